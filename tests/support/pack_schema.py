"""The shipped JSON Schema of pack.yml, applied by the jsonschema library."""

import json
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import yaml_file
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import manifest
from jsonschema import Draft7Validator

SCHEMA = json.loads((Path(__file__).resolve().parents[2] / "files" / "pack.schema.json").read_text())


def complaints(value):
    return [f"{error.json_path}: {error.message}" for error in Draft7Validator(SCHEMA).iter_errors(value)]


@pytest.fixture(autouse=True, scope="module")
def accepted_manifests_fit_the_schema():
    """Where a conftest imports this, each pack.yml that the validator accepts in a test must pass the schema too."""
    read = manifest.read

    def checked(sources, render, problems):
        result = read(sources, render, problems)
        file = sources.folder / manifest.MANIFEST
        if not problems and file.exists():
            assert complaints(yaml_file.read(file, [])) == []
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "read", checked)
        yield
