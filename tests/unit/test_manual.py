"""The manual's links lead somewhere, and its inventories and variables are ones that a run takes."""

import re
import textwrap

import pytest
import yaml
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import declared
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.variables import Variables

from tools.layout import CHECKOUT

README = CHECKOUT / "README.md"
PAGES = sorted([README, *CHECKOUT.glob("docs/*.md"), *CHECKOUT.glob("examples/*/README.md")])


def name(page):
    return str(page.relative_to(CHECKOUT))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links(page):
    for path, anchor in re.findall(r"\]\(([^):#\s]*)(?:#([^)]*))?\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    """Each YAML block that is a mapping, as text and parsed."""
    for text in map(textwrap.dedent, re.findall(r"```yaml\n(.*?) *```", page.read_text(), flags=re.S)):
        parsed = yaml.safe_load(text)
        if isinstance(parsed, dict):
            yield text, parsed


def inventories(page):
    return [text for text, parsed in examples(page) if {"all", "gpu-nodes"} & set(parsed)]


def check(given):
    Variables({key: value for key, value in given.items() if "{{" not in str(value)}).check()
    assert [key for key in given if key.startswith("vllm_") and key not in declared.variables()] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_link_and_anchor_resolves(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(CHECKOUT.glob("docs/*.md")) - {to for to, __ in links(README)} == set()


@pytest.mark.parametrize("text", [pytest.param(text, id=name(page)) for page in PAGES for text in inventories(page)])
def test_ansible_reads_each_inventory_and_a_run_takes_its_variables(text, tmp_path):
    (tmp_path / "inventory.yml").write_text(text)
    hosts = InventoryManager(DataLoader(), [str(tmp_path / "inventory.yml")]).get_hosts()
    assert hosts
    for host in hosts:
        given = {key: value for each in (*host.get_groups(), host) for key, value in each.get_vars().items()}
        check(given)
        assert "vllm_model" in given or "vllm_router_listen" in given


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_run_takes_the_variables_of_each_example(page):
    for __, parsed in examples(page):
        check(parsed)


def test_the_readme_shows_the_inventory_that_the_quick_start_deploys():
    (shown,), (deployed,) = inventories(README), inventories(CHECKOUT / "docs/versions.md")
    assert shown == deployed
