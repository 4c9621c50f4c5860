"""A run that reaches no node must not look like a success."""

import pytest

from tests.support import clones

pytestmark = pytest.mark.slow

PLAYBOOKS = sorted(path.name for path in (clones.ROOT / "playbooks").glob("*.yml"))
UNREADABLE = "gpu-nodes:\n\thosts: {node1: }\n"


@pytest.fixture
def play(tmp_path):
    def run(*arguments, status, **env):
        env = {**clones.environment(tmp_path), **env}
        return clones.run("ansible-playbook", *arguments, "-l", "gpu-nodes", cwd=clones.ROOT, env=env, status=status)

    return run


@pytest.mark.parametrize("playbook", PLAYBOOKS)
def test_an_inventory_without_hosts_is_refused(play, playbook):
    assert "The inventory has no host" in play(f"playbooks/{playbook}", status=4)


def test_a_syntax_check_needs_no_host(play):
    assert "playbook: deploy.yml" in play("deploy.yml", "--syntax-check", status=0)


def test_an_unreadable_inventory_is_refused_without_our_settings(play, tmp_path):
    (tmp_path / "hosts.yml").write_text(UNREADABLE)
    output = play("deploy.yml", "-i", tmp_path / "hosts.yml", status=4, ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED="0")
    assert "The inventory has no host" in output


def test_a_checkout_refuses_one_unreadable_inventory_among_several(play, tmp_path):
    (tmp_path / "good.yml").write_text("gpu-nodes: {hosts: {node2: {ansible_connection: local}}}\n")
    (tmp_path / "bad.yml").write_text(UNREADABLE)
    output = play("deploy.yml", "--list-hosts", "-i", tmp_path / "good.yml", "-i", tmp_path / "bad.yml", status=1)
    assert f"Completely failed to parse inventory source {tmp_path / 'bad.yml'}" in output
