import re
from pathlib import Path

import pytest
from ansible.errors import AnsibleUndefinedVariable
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import variables

ROOT = Path(__file__).resolve().parents[4]


def check(**given):
    variables.check(given, lambda value: value)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("vllm_apikey", "vllm_api_key"),
        ("vllm_api_keys", "vllm_api_key"),
        ("vllm-api-key", "vllm_api_key"),
        ("VLLM_API_KEY", "vllm_api_key"),
        ("vlm_model", "vllm_model"),
        ("vllm_arg", "vllm_args"),
        ("vllm_modle", "vllm_model"),
        ("vllm_pack", "vllm_packs"),
        ("vllm_timeout_drain", "vllm_drain_timeout"),
        ("vllm_min_availible", "vllm_min_available"),
    ],
)
def test_a_near_miss_is_refused_with_the_likely_name(name, meant):
    with pytest.raises(FleetError, match=f"^{name} is no variable of fleetops.vllm. Write {meant},"):
        check(**{name: 1})


def test_the_users_own_variables_are_fine():
    own = ["vllm_version", "vllm_model_dir", "vllm_api_key_file", "vllm_team", "vault_vllm_api_key", "vllm_gpus"]
    check(**dict.fromkeys(own, 1), vllm_models={"a": "/a"}, vllm_model="{{ vllm_models.a }}")
    check(vllm_venv="/opt/venv", vllm_hosts=["a"], vllm_apikey="k", vllm_api_key="{{ vllm_apikey }}")


def test_a_misspelled_key_is_refused_although_a_template_reads_it():
    with pytest.raises(FleetError, match="Write vllm_api_key"):
        check(vllm_apikey="k", header="Bearer {{ vllm_apikey }}")


def test_no_name_that_the_project_uses_is_a_near_miss():
    files = [
        path for top in ("roles", "playbooks", "awx", "inventories", "examples") for path in (ROOT / top).rglob("*.yml")
    ]
    text = "\n".join(path.read_text() for path in files if "collections" not in path.relative_to(ROOT).parts)
    names = {*re.findall(r"register: (vllm_\w+)", text), *re.findall(r"^ *(vllm_\w+):", text, re.MULTILINE)}
    assert "vllm_outcome" in names
    assert {name: variables.likely(name) for name in names - set(variables.specs()) if variables.likely(name)} == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"vllm_port": "80a"}, 'vllm_port is "80a". Give a whole number.'),
        ({"vllm_port": None}, "vllm_port is null. Give a whole number."),
        ({"vllm_install": "aside"}, 'vllm_install is "aside". Give one of in_place, beside.'),
        ({"vllm_model": ["/a"]}, "vllm_model is a list. Give a text."),
        ({"vllm_args": "--secret"}, "vllm_args is a text. Give a mapping."),
        ({"vllm_force_restart": "maybe"}, 'vllm_force_restart is "maybe". Give true or false.'),
    ],
)
def test_a_wrong_type_is_one_line(given, message):
    with pytest.raises(FleetError) as raised:
        check(**given)
    assert str(raised.value) == message


def test_text_from_the_command_line_and_a_variable_that_this_run_lacks_are_fine():
    check(vllm_port="8001", vllm_force_restart="true", vllm_soak_seconds="1.5", vllm_model=None)

    def undefined(value):
        raise AnsibleUndefinedVariable("vault")

    variables.check({"vllm_model": "{{ vault }}"}, undefined)
