"""The manual's links lead somewhere, and a run reads each of its examples. install/test_manual_runs.py runs them."""

import re
import subprocess
from collections import defaultdict

import pytest
from ansible import template
from ansible.cli.playbook import PlaybookCLI
from ansible.inventory.manager import InventoryManager
from ansible.parsing.dataloader import DataLoader
from ansible.parsing.splitter import parse_kv
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import declared, requests, settings
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs.variables import Variables
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import checks, loader

from tests.support import manual
from tests.support.manual import PAGES, README, name
from tools.layout import CHECKOUT


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def links(page):
    for path, anchor in re.findall(r"\]\(([^):#\s]*)(?:#([^)]*))?\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_link_and_anchor_resolves(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(CHECKOUT.glob("docs/*.md")) - {to for to, __ in links(README)} == set()


def trusted(value):
    if isinstance(value, dict):
        return {key: trusted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(trusted, value))
    if not isinstance(value, str):
        return value
    return getattr(template, "trust_as_template", str)(re.sub(r"lookup\(.*\)", "'found'", value))


def read(given, host="node", hostvars=None):
    """As a deploy does. What the example leaves to the reader to define is a path."""
    assert [key for key in given if key.startswith("vllm_") and key not in declared.variables()] == []
    own = dict.fromkeys(re.findall(r"\{\{ (\w+) \}\}", str(given)), "/own")
    hostvars = hostvars or {host: given}
    task_vars = {
        **own,
        **trusted(given),
        "inventory_hostname": host,
        "hostvars": hostvars,
        "groups": {"all": [*hostvars]},
    }
    variables = Variables(task_vars, template.Templar(DataLoader(), task_vars))
    variables.check()
    variables.sealed()
    settings.read(variables)
    request = requests.read(variables)
    named = [pack.get("name") if isinstance(pack, dict) else pack for pack in request.packs]
    assert [pack for pack in named if pack and "/" not in pack and not (loader.SHIPPED / pack).is_dir()] == []
    checks.resolve([check for check in request.checks if "needs" not in check])
    return request


@pytest.mark.parametrize("example", manual.inventories(), ids=lambda example: name(example.page))
def test_ansible_reads_each_inventory_and_a_run_takes_its_variables(example, tmp_path):
    (tmp_path / "inventory.yml").write_text(example.text)
    hostvars = defaultdict(dict)
    for host in InventoryManager(DataLoader(), [str(tmp_path / "inventory.yml")]).get_hosts():
        for each in (*host.get_groups(), host):
            hostvars[host.name].update(each.get_vars())
    assert hostvars
    for host, given in hostvars.items():
        assert read(given, host, hostvars).server.model or {"vllm_model_source", "vllm_router_listen"} & set(given)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_run_takes_the_variables_of_each_example(page):
    for example in manual.examples(page):
        read(example.value)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_each_command_is_one_that_a_shell_make_and_ansible_take(page):
    commands = manual.commands(page)
    subprocess.run(["bash", "-n"], input="\n".join(commands), text=True, check=True)
    targets = re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), flags=re.M)
    assert set(re.findall(r"^(?:sudo )?make ([\w-]+)", "\n".join(commands), flags=re.M)) <= set(targets)
    for command in filter(manual.plays, commands):
        cli = PlaybookCLI(["ansible-playbook"])
        cli.init_parser()
        options = cli.parser.parse_args(manual.words(command.partition("ansible-playbook")[2]))
        (playbook,) = options.args
        assert (CHECKOUT / re.sub(r"^fleetops\.vllm\.(\w+)$", r"playbooks/\1.yml", playbook)).is_file()
        assert all(each == "inventory.yml" or (CHECKOUT / each).exists() for each in options.inventory or [])
        for extra in options.extra_vars:
            read({} if extra.startswith("@") else DataLoader().load(extra) if extra[0] == "{" else parse_kv(extra))


def test_the_readme_shows_the_inventory_that_the_quick_start_deploys():
    assert manual.inventories(CHECKOUT / "docs/versions.md")[0].text in [
        each.text for each in manual.inventories(README)
    ]
