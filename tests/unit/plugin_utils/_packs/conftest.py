import pytest
from ansible import constants

from tests.support.pack_schema import accepted_manifests_fit_the_schema  # noqa: F401


@pytest.fixture(autouse=True)
def new_run(tmp_path_factory, monkeypatch):
    """Each test is a run of its own, and may begin another."""

    def begin():
        monkeypatch.setattr(constants, "DEFAULT_LOCAL_TMP", str(tmp_path_factory.mktemp("run")))

    begin()
    return begin
