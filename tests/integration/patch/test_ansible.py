"""fleetops.vllm.patch and fleetops.vllm.pin through a real ansible-playbook."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.pack_files import commit_all, git, sha, write_files
from tests.support.patch_node import Node, edit, install, snapshot, write_wheel

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[3]


def task(packs, module="patch", **options):
    common = {"python": "{{ python }}", "env": {"PYTHONPATH": "{{ site }}"}, "state_dir": "{{ state }}"}
    return {f"fleetops.vllm.{module}": {"packs": json.loads(json.dumps(packs, default=str)), **common, **options}}


def play(nodes, tasks, *flags, interpreter=sys.executable, fails=False):
    """Returns the output. The playbook lies in the first node's folder."""
    hosts = {
        f"node{number}": {"python": node.python, "site": str(node.site), "state": str(node.state)}
        for number, node in enumerate(nodes)
    }
    folder = nodes[0].folder
    local = {"ansible_connection": "local", "ansible_python_interpreter": interpreter}
    files = {
        "hosts.yml": json.dumps({"all": {"hosts": hosts, "vars": local}}),
        "play.yml": json.dumps([{"hosts": "all", "gather_facts": False, "tasks": tasks}]),
    }
    write_files(folder, files)
    temporary = write_files(folder / "tmp", {})
    env = {**os.environ, "ANSIBLE_CONFIG": str(CHECKOUT / "ansible.cfg"), "ANSIBLE_NOCOLOR": "1"}
    env.update(TMPDIR=str(temporary), ANSIBLE_REMOTE_TMP=str(temporary), ANSIBLE_LOCAL_TEMP=str(temporary))
    command = [Path(sys.executable).parent / "ansible-playbook", "-i", "hosts.yml", "play.yml", *flags]
    done = subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, text=True, check=False)
    output = done.stdout + done.stderr
    assert bool(done.returncode) == fails, output
    assert "Traceback" not in output and not list(temporary.iterdir())
    return output


def test_from_an_upstream_diff_to_a_hotfix_and_back(node):
    before = node.snapshot()
    commit_all(upstream := write_files(node.folder / "upstream", node.files))
    commit_all(write_files(upstream, {"vllm/a.py": "A = 2\n"}))
    hotfix = write_files(node.folder / "hotfix", {"fix.patch": git(upstream, "format-patch", "--stdout", "-1")})

    output = play([node], [{**task(["./hotfix"]), "ignore_errors": True}, task(["./hotfix"], "pin")])
    assert "the pack has no pin for it" in " ".join(output.split())
    assert (hotfix / "pins.sha256").read_text() == sha("A = 1\n") + "  vllm/a.py\n"

    output = play([node], [task(["./hotfix"])], "--check", "--diff")
    assert "-A = 1\n+A = 2\n" in output and "changed=1" in output
    assert node.snapshot() == before and not node.state.exists()

    served = {"ansible.builtin.assert": {"that": "lookup('file', site ~ '/vllm/a.py') == 'A = 2'"}}
    output = play([node], [task(["./hotfix"]), task(["./hotfix"]), served, task([]), task([])])
    assert re.findall(r"^(ok|changed):", output, re.MULTILINE) == ["changed", "ok", "ok", "changed", "ok"]
    assert node.snapshot() == before


def test_round_trips_do_not_depend_on_the_number_of_files(node):
    def pack(count):
        return node.pack({"copy": {"src": "d", "dest": "vllm/"}}, files={f"d/{n}.py": f"{n}\n" for n in range(count)})

    few, many = pack(2), pack(300)
    output = play([node], [task([few]), task([many]), task([many])], "-vvv")
    counts = [(part.count("> EXEC "), part.count("> PUT ")) for part in re.split(r"\n(?:ok|changed): ", output)]
    assert counts[0] == counts[1] and counts[1][1] == 1
    assert counts[2] == (1, 0)


def test_two_hosts_with_a_template_a_git_payload_and_variant_pins(node):
    other = Node(node.folder / "other", node.python, {**node.files, "vllm/a.py": "A = 1  # vendor\n"})
    files = {
        "t.j2": "host = '{{ inventory_hostname }}\\n'\r\n{% if true %}\r\nü\r\n{% endif %}\r\n",
        "j.j2": "{{ [1] }}",
    }
    commit_all(payload := write_files(node.folder / "payload", files))
    steps = [{"template": {"src": f"{name}.j2", "dest": f"vllm/{name}.py"}} for name in "tj"]
    # Jinja in a pack's own text is not Ansible's to expand.
    pack = write_files(node.pack(*steps, edit("vllm/a.py", "1", "'{{ x }}'"), pins={}), {"pins.sha256": "# ours"})
    packs = [{"path": pack, "payload": {"git": payload, "ref": "main"}}]
    play([node, other], [task(packs, "pin"), task(packs)])
    assert [each.read("vllm/t.py") for each in (node, other)] == [f"host = 'node{n}\\n'\r\nü\r\n" for n in (0, 1)]
    assert (node.read("vllm/j.py"), other.read("vllm/a.py")) == ("[1]", "A = '{{ x }}'  # vendor\n")
    comment, *lines = (pack / "pins.sha256").read_text().splitlines()
    assert (comment, len(lines)) == ("# ours", 2)


def test_mistakes_are_messages(node):
    undefined = node.pack({"template": {"src": "t", "dest": "vllm/t"}}, files={"t": "{{ nope }}"})
    tasks = [task([undefined]), task(["./absent"]), task([], python="/no/python"), task([], state_dir="relative")]
    output = play([node], [{**each, "ignore_errors": True} for each in tasks[:-1]] + tasks[-1:], fails=True)
    for part in ("'nope' is undefined", "neither beside the playbook", "Cannot run /no/python", "relative path"):
        assert part in " ".join(output.split()).replace("''", "'")


def test_every_kind_of_step_and_adoption_on_python_3_8(tmp_path):
    python = os.environ.get("FLEETOPS_PYTHON38") or pytest.skip("FLEETOPS_PYTHON38 is not set")
    node = Node(tmp_path, python, {"vllm/__init__.py": "", "vllm/a.py": "A = 1\n", "vllm/b.py": ""})
    install(node.site, "lib", "1.0", {"lib/__init__.py": ""})
    before = node.snapshot()
    with tarfile.open(tmp_path / "vllm.tar.gz", "w:gz") as archive:
        archive.add(node.site / "vllm", "usr/lib/vllm")
    write_files(node.site, {"vllm/a.py": "A = 'patched by a script'\n"})
    files = {
        "x.diff": "--- a/vllm/a.py\n+++ b/vllm/a.py\n@@ -1 +1 @@\n-A = 2\n+A = 3\n",
        "s.py": "import sys, vllm.a\nopen(vllm.a.__file__, 'a').write('V = %d.%d' % sys.version_info[:2])",
        "t": "{{ 6 * 7 }}\n",
    }
    pack = node.pack(
        edit("vllm/a.py", "1", "2"),
        {"diff": {"src": "x.diff"}},
        {"script": {"src": "s.py"}},
        {"append": {"path": "vllm/a.py", "content": "end\n"}},
        {"delete": {"path": "vllm/b.py"}},
        {"template": {"src": "t", "dest": "vllm/t"}},
        {"wheel": {"src": "*.whl"}},
        files=files,
        requires={"packages": {"vllm": "~=1.0"}},
    )
    write_wheel(pack, "lib", "2.0", {"lib/__init__.py": "2"})
    keep = {"ansible.builtin.command": {"argv": ["cp", "-a", str(node.site), str(tmp_path / "patched")]}}
    play([node], [task([pack], originals="vllm.tar.gz"), keep, task([])], "--diff", interpreter=python)
    patched = snapshot(tmp_path / "patched")
    assert [patched[path][0] for path in ("vllm/a.py", "vllm/t", "lib/__init__.py")] == [
        b"A = 3\nV = 3.8\nend\n",
        b"42\n",
        b"2",
    ]
    assert "vllm/b.py" not in patched and node.snapshot() == before
