"""awx/ against the real awxkit and ansible-builder. No live AWX is used."""

import re

import pytest
import yaml

from tests.support import clones
from tests.support.awx_api import Api
from tests.support.awx_jobs import questions, resources
from tools import environments

RESOURCES = resources()
KINDS = [kind for kind in RESOURCES if kind not in ("settings", "shared")]
TEMPLATES = [*RESOURCES["job_templates"], *RESOURCES["workflow_job_templates"]]


def assets(items):
    for item in items:
        yield item
        for related in item.get("related", {}).values():
            if isinstance(related, list) and "natural_key" in related[0]:
                yield from assets(related)


ASSETS = list(assets(item for kind in KINDS for item in RESOURCES[kind]))


def test_every_question_sets_a_documented_variable():
    (play,) = yaml.safe_load((clones.ROOT / "awx/playbooks/parts/answers.yml").read_text())
    read = {re.search(r"vllm_survey_\w+", text)[0]: name for name, text in play["vars"]["vllm_survey"].items()}
    assert {question["variable"] for template in TEMPLATES for question in questions(template)} == read.keys()
    reference = (clones.ROOT / "docs/reference.md").read_text()
    for answer, variable in read.items():
        assert answer.replace("_survey", "") == variable and f"| `{variable}` |" in reference


@pytest.mark.parametrize("template", RESOURCES["job_templates"], ids=lambda template: template["name"])
def test_a_job_has_its_playbook_and_one_slice(template):
    assert (clones.ROOT / template["playbook"]).is_file()
    assert template["job_slice_count"] == 1


@pytest.fixture
def api():
    """An AWX with what the file needs to be there already."""
    with Api({"credential", *(field for asset in ASSETS for field in asset)} - {"related", "natural_key"}) as api:
        organization = api.add("organizations", {"name": "Default"})
        api.add("inventories", {"name": "GPU nodes", "organization": organization["id"]})
        yield api


def awx_import(api, folder, path):
    env = {**clones.environment(folder, environments.programs("packaging")), "no_proxy": "127.0.0.1"}
    env.update(CONTROLLER_HOST=f"http://127.0.0.1:{api.server_port}", CONTROLLER_OAUTH_TOKEN="token")
    with path.open() as file:
        clones.run("awx", "import", "--conf.format", "yaml", cwd=folder, env=env, stdin=file)


@pytest.mark.slow
def test_a_private_repository_and_registry_get_their_credentials(api, tmp_path):
    def credential(name, type_name, kind):
        credential_type = api.add("credential_types", {"name": type_name, "kind": kind})
        links = {"organization": api.all("organization")[0]["id"], "credential_type": credential_type["id"]}
        return api.add("credentials", {"name": name, **links})["id"]

    credential("vLLM repository", "Machine", "ssh")
    repository = credential("vLLM repository", "Source Control", "scm")
    registry = credential("vLLM registry", "Container Registry", "registry")
    # The edit that the file's comment asks for.
    shipped = (clones.ROOT / "awx/resources.yml").read_text()
    edited = re.sub(r"    \{\}\n((?:    # .*\n)+)", lambda lines: lines[1].replace("# ", ""), shipped)
    (tmp_path / "resources.yml").write_text(edited)

    awx_import(api, tmp_path, tmp_path / "resources.yml")
    assert [project["credential"] for project in api.all("project")] == [repository]
    assert [image["credential"] for image in api.all("execution_environment")] == [registry]


@pytest.mark.slow
def test_awx_import_creates_and_links_everything_once(api, tmp_path):
    for _ in range(2):
        awx_import(api, tmp_path, clones.ROOT / "awx/resources.yml")
        assert len(api.objects) == 2 + len(ASSETS)

    assert "credential" not in api.all("project")[0]
    for asset in ASSETS:
        key = asset["natural_key"]
        name = "identifier" if "identifier" in key else "name"
        (stored,) = (each for each in api.all(key["type"]) if each[name] == key[name])
        for field, value in asset.items():
            if field in ("project", "inventory", "execution_environment", "organization", "unified_job_template"):
                assert api.objects[stored[field]]["name"] == value["name"]
        assert stored.get("survey_spec") == asset.get("related", {}).get("survey_spec")
    nodes = {node["identifier"]: node for node in api.all("workflow_job_template_node")}
    assert nodes["check"]["success_nodes"] == [nodes["approval"]["id"]]
    assert nodes["approval"]["success_nodes"] == [nodes["deploy"]["id"]]
    assert nodes["approval"]["create_approval_template"]["name"]
    assert api.objects[api.all("schedule")[0]["unified_job_template"]]["name"] == "vLLM status"


@pytest.mark.slow
def test_ansible_builder_takes_the_execution_environment(tmp_path):
    env = clones.environment(tmp_path, environments.programs("packaging"))
    definition = "awx/execution-environment.yml"
    clones.run("ansible-builder", "create", "--file", definition, "--context", tmp_path, cwd=clones.ROOT, env=env)
    assert (tmp_path / "_build/requirements.txt").read_text() == (clones.ROOT / "requirements.txt").read_text()
    assert "git-core" in (tmp_path / "_build/bindep.txt").read_text()
