"""The rehearsal finds who knows the parsers' names."""

import subprocess
import sys

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._operations import rehearsal_helper

from tests.support.pack_files import write_files

LATE = {
    "vllm/reasoning/__init__.py": "NAMES = {}\nclass ReasoningParserManager: get_reasoning_parser = NAMES.__getitem__",
    "vllm/reasoning/mine.py": "from . import NAMES\nNAMES['mine'] = object",
}


@pytest.mark.parametrize(
    ("files", "name", "answer"), [(LATE, "mine", "True"), (LATE, "mien", "KeyError: 'mien'"), ({}, "mine", "False")]
)
def test_a_reasoning_parser_that_the_server_imports_late_is_validated(tmp_path, files, name, answer):
    write_files(tmp_path, {"vllm/__init__.py": "", **files})
    code = f"import runpy; print(runpy.run_path({rehearsal_helper.__file__!r})['has_parser']('reasoning', {name!r}, 0))"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (ran.stdout + ran.stderr).splitlines()[-1] == answer
