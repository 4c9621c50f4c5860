"""A module has no role to give it defaults, so its spec repeats a few. Sanity holds its documentation to that spec."""

import json
from pathlib import Path

from ansible_collections.fleetops.vllm.plugins.module_utils._base import module
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.snapshot import Patience

VARIABLES = json.loads((Path(__file__).parents[2] / "files" / "variables.json").read_text())


def test_the_modules_defaults_are_those_of_the_variables():
    spec = {**module.PACKS, **module.EDITS, **module.RETENTION, **module.PATIENCE}
    defaults = {name: option["default"] for name, option in spec.items() if "default" in option}
    for repeated in (defaults, vars(Patience())):
        assert repeated == {name: VARIABLES[f"vllm_{name}"]["default"] for name in repeated}
