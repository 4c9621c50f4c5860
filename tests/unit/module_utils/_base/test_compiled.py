import importlib
import marshal
import os
import sys

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base import compiled


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Imports a file with this text, as one run would. Returns its value, and whether it was compiled."""
    (tmp_path / "ours" / "module_utils").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(compiled, "_PLUGINS", "ours")

    def once(text="VALUE = 1", file=tmp_path / "compiled"):
        (tmp_path / "ours" / "module_utils" / "one.py").write_text(text)
        try:
            with compiled.Cache(str(file)) as cache:
                value = importlib.import_module("ours.module_utils.one").VALUE
        finally:
            for name in [name for name in sys.modules if name.split(".")[0] == "ours"]:
                del sys.modules[name]
        cache.save()
        return value, cache.has_news

    return once


def test_a_file_is_compiled_once_and_again_when_it_has_changed(run):
    assert [run(), run(), run("VALUE = 2"), run("VALUE = 2")] == [(1, True), (1, False), (2, True), (2, False)]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:20] + b"?" + data[21:]]
)
def test_a_damaged_cache_is_made_again(run, tmp_path, damage):
    run()
    (tmp_path / "compiled").write_bytes(damage((tmp_path / "compiled").read_bytes()))
    assert [run(), run()] == [(1, True), (1, False)]


def test_a_cache_that_another_account_could_have_written_is_not_run(run, tmp_path, monkeypatch):
    run()
    (tmp_path / "compiled").chmod(0o666)
    assert [run(), run()] == [(1, True), (1, False)]
    monkeypatch.setattr(os, "geteuid", lambda: (tmp_path / "compiled").stat().st_uid + 1)
    assert run() == (1, True)


def test_code_that_was_compiled_in_another_folder_names_todays_file(run, tmp_path):
    text, file = "VALUE = (lambda: 0).__code__.co_filename", str(tmp_path / "compiled")
    here = run(text)[0]
    ((name, (digest, _)),) = compiled.read(file).items()
    compiled.write(file, {name: (digest, marshal.dumps(compile(text, "/gone/one.py", "exec")))})
    assert run(text) == (here, False)


def test_a_run_goes_on_where_no_cache_can_be_written(run, tmp_path):
    assert run(file=tmp_path / "no" / "folder") == (1, True)
