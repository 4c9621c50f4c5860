"""What the user's manual of the second release names is still there. A break needs its step in the changelog."""

import json
import re

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import declared

from tests.support import released
from tools.layout import CHECKOUT


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return released.checkout(tmp_path_factory.mktemp("released"), released.SECOND)


@pytest.fixture(scope="module")
def manual(old):
    pages = {old / "README.md", *old.glob("docs/*.md")} - {old / "docs/architecture.md", old / "docs/development.md"}
    return "\n".join(page.read_text() for page in sorted(pages))


def defaults(checkout):
    return {file.parts[-3]: yaml.safe_load(file.read_text()) for file in checkout.glob("roles/*/defaults/main.yml")}


def changelog(*sections):
    fragments = [yaml.safe_load(file.read_text()) for file in CHECKOUT.glob("changelogs/fragments/*.yml")]
    return str([fragment.get(section) for fragment in fragments for section in sections])


def test_each_role_has_its_variables_and_their_defaults(old):
    before, now = defaults(old), defaults(CHECKOUT)
    differing = {name for role in before for name in before[role] if now[role].get(name, "gone") != before[role][name]}
    assert len(before) == 6
    assert {name for name in differing if name not in changelog("breaking_changes", "removed_features")} == set()


def test_each_choice_is_taken(old):
    for spec in yaml.safe_load((old / "tools/roles.yml").read_text()).values():
        for name, option in spec["options"].items():
            if name not in changelog("breaking_changes", "removed_features"):
                assert all(declared.variables()[name].typed(choice) == choice for choice in option.get("choices", []))


def test_each_playbook_is_there(old):
    playbooks = [file for folder in (".", "playbooks", "awx/playbooks") for file in (old / folder).glob("*.yml")]
    assert len(playbooks) > 20
    assert [file for file in playbooks if not (CHECKOUT / file.relative_to(old)).exists()] == []


def test_each_role_leaves_its_result(manual):
    results = re.findall(r"^\| `(vllm_\w+)` \|.*\| `(vllm_\w+)[.\w]*` \|$", manual, re.M)
    assert len(results) == 5
    for role, name in results:
        assert any(f"register: {name}\n" in file.read_text() for file in CHECKOUT.glob(f"roles/{role}/tasks/*.yml"))


def documented(checkout, module):
    """Its options, and the fields of its result."""
    texts = [(checkout / "plugins" / file).read_text() for file in ("doc_fragments/options.py", f"modules/{module}.py")]
    fragments, own = (
        {name: yaml.safe_load(body) for name, body in re.findall(r'(\w+) = r"""(.*?)"""', text, re.S)} for text in texts
    )
    used = [
        name.split(".")[3:] or ["documentation"]
        for name in own["DOCUMENTATION"].get("extends_documentation_fragment", [])
    ]
    parts = [*(fragments[name.upper()] for (name,) in used), own["DOCUMENTATION"]]
    options = {name: option for part in parts for name, option in part["options"].items()}
    return {name for name in options if "Leave it unset" not in str(options[name])}, set(own["RETURN"])


@pytest.mark.parametrize("module", ["patch", "node_info", "health", "status_info"])
def test_a_module_for_users_has_its_options_and_results(old, module):
    assert [before - now for before, now in zip(documented(old, module), documented(CHECKOUT, module))] == [set()] * 2


def test_each_other_module_is_there_or_says_what_replaces_it(old):
    gone = {file.stem for file in old.glob("plugins/modules/*.py") if not (CHECKOUT / file.relative_to(old)).exists()}
    assert gone <= set(yaml.safe_load((CHECKOUT / "meta/runtime.yml").read_text())["plugin_routing"]["modules"])


def keys(schema):
    if isinstance(schema, list):
        return {key for item in schema for key in keys(item)}
    return {*schema.get("properties", ()), *keys(list(schema.values()))} if isinstance(schema, dict) else set()


def test_each_key_of_a_pack_is_taken(old):
    before, now = (keys(json.loads((each / "files/pack.schema.json").read_text())) for each in (old, CHECKOUT))
    assert {"steps", "script", "shell"} <= before
    assert before - now == set()


def test_each_shipped_pack_and_check_is_there(old):
    def names(checkout):
        checks = yaml.safe_load((checkout / "files/checks.yml").read_text())["checks"]
        return {*(check["name"] for check in checks), *(folder.name for folder in checkout.glob("files/packs/*"))}

    gone = names(old) - names(CHECKOUT)
    assert {name for name in gone if name not in changelog("breaking_changes", "removed_features")} == set()
