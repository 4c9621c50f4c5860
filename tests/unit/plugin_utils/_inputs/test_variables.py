import re
from pathlib import Path

import pytest
from ansible import template
from ansible.parsing.dataloader import DataLoader
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import declared, requests, settings
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.variables import Variables

ROOT = Path(__file__).resolve().parents[4]


def check(**given):
    Variables(given).check()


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
    assert {name: declared.likely(name) for name in names - set(declared.variables()) if declared.likely(name)} == {}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"vllm_port": "80a"}, 'vllm_port is "80a". Give a whole number from 1 to 65535.'),
        ({"vllm_port": None}, "vllm_port is null. Give a whole number from 1 to 65535."),
        ({"vllm_port": 65536}, "vllm_port is 65536. Give a whole number from 1 to 65535."),
        ({"vllm_hang_timeout": -1}, "vllm_hang_timeout is -1. Give a whole number of 0 or more."),
        ({"vllm_stop_timeout": True}, "vllm_stop_timeout is true. Give a whole number of 0 or more."),
        ({"vllm_ready_timeout": "inf"}, 'vllm_ready_timeout is "inf". Give a number of 0 or more.'),
        (
            {"vllm_batch_size": "0%"},
            'vllm_batch_size is "0%". Give a whole number of 1 or more, or a percentage like 10%.',
        ),
        ({"vllm_agreement": "seriel"}, 'vllm_agreement is "seriel". Give one of true, false, serial.'),
        ({"vllm_user": "a b"}, 'vllm_user is "a b". Give a name of letters, digits, dots, dashes and underscores.'),
        (
            {"vllm_allow_log": ["a", " "]},
            "vllm_allow_log is a list. Give a list of texts, each of one line and none of them empty.",
        ),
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


def templated(**given):
    trusted = getattr(template, "trust_as_template", str)
    given = {name: trusted(value) if isinstance(value, str) else value for name, value in given.items()}
    return Variables(given, template.Templar(DataLoader(), given))


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("vllm_port", "8001", 8001),
        ("vllm_port", "{{ 8000 + 1 }}", 8001),
        ("vllm_force_restart", "true", True),
        ("vllm_soak_seconds", "1.5", 1.5),
        ("vllm_model", "", None),
        ("vllm_max_slowdown", "", None),
        ("vllm_label", 2, "2"),
        ("vllm_batch_size", " 25 %", "25%"),
        ("vllm_agreement", "Serial", "serial"),
        ("vllm_agreement", "no", False),
        ("vllm_checks", "default, tools", ["default", "tools"]),
        ("vllm_checks", None, ["default"]),
        ("vllm_packs", [], []),
        ("vllm_port", "{{ nothing | default(omit) }}", 8000),
        ("vllm_args", "{{ {'a': 1, 'b': omit} }}", {"a": 1}),
    ],
)
def test_values_as_a_survey_or_a_template_gives_them(name, given, value):
    assert templated(**{name: given})[name] == value


def test_every_default_is_a_value_that_its_variable_takes():
    for variable in declared.variables().values():
        assert str(variable.typed(variable.default)).removesuffix(".0") == str(variable.default)


def test_a_playbook_reads_only_the_variables_that_it_needs():
    variables = templated(vllm_model="{{ models }}", vllm_api_key="{{ vault }}", vllm_label="{{ tag }}", vllm_port=9)
    variables.check()
    assert settings.read(variables, settings.Stopping).port == 9
    with pytest.raises(FleetError, match=r"^vllm_label cannot be read: .*'tag' is undefined"):
        settings.read(variables, settings.Starting)
    with pytest.raises(FleetError, match=r"^vllm_model cannot be read"):
        requests.read(variables)


def test_a_secret_in_the_environment_is_only_in_what_is_sealed():
    proxy = "http://me:s3cret@proxy"
    variables = Variables({"vllm_env": {"A": 1, "HF_TOKEN": "s3cret", "https_proxy": proxy}, "vllm_api_key": "s3cret"})
    assert "s3cret" not in str([settings.read(variables), requests.read(variables), variables.sealed()])
    assert variables["vllm_secret_env"] == {"HF_TOKEN": "s3cret", "https_proxy": proxy}
    assert variables.download_env() == {"A": 1, "https_proxy": proxy}


def test_a_drain_waits_as_long_as_the_servers_router_does():
    hostvars = {"gate": {"vllm_router_request_timeout": "77"}}
    assert settings.read(Variables({"hostvars": hostvars, "vllm_router_host": "gate"})).drain_timeout == 77
    assert settings.read(Variables({"hostvars": hostvars})).drain_timeout == 1800


def test_another_hosts_wrong_value_names_that_host():
    with pytest.raises(FleetError, match=r"^vllm_port of b is 0. Give"):
        Variables({"hostvars": {"b": {"vllm_port": 0}}}).of("b")["vllm_port"]
