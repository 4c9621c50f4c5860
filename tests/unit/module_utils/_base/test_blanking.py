import json

from ansible_collections.fleetops.vllm.plugins.module_utils._base.blanking import Blanker
from hypothesis import given, settings
from hypothesis import strategies as st


def test_a_secret_that_contains_another_is_blanked_whole():
    blanked = Blanker({"A": "key-"}, {"B": "key-and-more"})({"log": ["key-and-more, key-"], "pid": 1})
    assert blanked == {"log": ["********, ********"], "pid": 1}


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("\\'\" \t\r\né中", max_size=3), min_size=3, max_size=3))
def test_however_a_program_prints_a_secret_no_line_shows_it(around):
    secret = "s3cret".join(around)
    for printed in (
        secret,
        repr(secret),
        ascii(secret),
        json.dumps(secret),
        repr({"A": secret + "'\""}),
        str(secret.encode()),
    ):
        assert "s3cret" not in str(Blanker({"A": secret})(printed.splitlines()))
