"""The shell step, with and without the right to mount."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import venv

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.module_utils._files.plan import Plan
from ansible_collections.fleetops.vllm.plugins.module_utils._files.sandbox import job
from ansible_collections.fleetops.vllm.plugins.module_utils._files.session import open_session

from tests.support.fleet import wait_for
from tests.support.pack_files import load, refusal, sha, write_files
from tests.support.patch_node import Node, contents, edit, install, put, snapshot, write_archive, write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

START = """#!/bin/bash
root() { python3 -S -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])"; }
V=$(root vllm)
"""
RANDOM = 'head -c8 /dev/urandom | od -An -tx8 >"$V/stamp"\n'


def shell(node, body, *before, files=None, pins=None, **step):
    files = {"s/run.sh": START + body, **(files or {})}
    return node.pack(*before, {"shell": {"src": "s/run.sh", **step}}, files=files, pins=pins)


def planned(node, pack, **options):
    """A plan, for what only a deploy has: a model, and imports."""
    given, sources = node.options(pack, archive=str(node.folder / "archive"), **options)
    write_archive(given["archive"], sources)
    with open_session(given, "service", {**os.environ, **given["env"]}, read_only=True) as session:
        plan = Plan(session.survey, session.blobs, given["packs"])
        return plan, {path: plan.trees[0].read(path) for path in plan.trees[0].staged}


def test_what_it_changes_is_the_result_and_can_be_undone(node, either_way):
    before = node.snapshot()
    body = """set -e
    sed -i s/2/3/ "$V/a.py"; mv "$V/core" "$V/kern"; ln -s a.py "$V/link.py"; ln -s "$PWD/extra" "$V/extra"
    cat >"$V/../beside.py" <<END
$1 $MODE
END
    ./tool "$V/made"
    """
    files = {"s/extra/e.py": "E", "s/tool": ('#!/bin/sh\ninstall -m 755 /dev/null "$1"', 0o755)}
    step = {"needs": ["extra", "tool"], "args": ["a  b"], "env": {"MODE": 1}}
    pack = shell(node, body, edit("vllm/a.py", "1", "2"), files=files, **step)
    assert node.patch(pack, check=True)["changed"] and node.snapshot() == before and not node.state.exists()
    node.patch(pack)
    names = ("vllm/a.py", "vllm/link.py", "vllm/extra/e.py", "beside.py", "vllm/kern/c.py")
    assert list(map(node.read, names)) == ["A = 3\n", "A = 3\n", "E", "a  b 1\n", node.files["vllm/core/c.py"]]
    assert not (node.site / "vllm/core").exists() and os.access(node.site / "vllm/made", os.X_OK)
    node.patch()
    assert node.snapshot() == before


def test_an_edited_script_starts_from_the_originals_and_an_unchanged_one_does_not_run(node, either_way):
    first = shell(node, RANDOM + 'echo one >>"$V/a.py"; mkdir "$V/new"; touch "$V/new/f"; rm "$V/b.py"')
    assert node.patch(first)["changed"] and not node.patch(first)["changed"]
    node.patch(shell(node, 'echo two >>"$V/a.py"; ls "$V" >seen; mv seen "$V"'))
    assert node.read("vllm/a.py") == "A = 1\ntwo\n"
    assert sorted(node.read("vllm/seen").split()) == ["__init__.py", "a.py", "b.py", "core", "tool.sh"]


def test_fixed_paths_work_and_the_nodes_own_files_stay(node, either_way):
    workspace = write_files(node.folder / "workspace", {"stale": "", "s/n.py": "stale"})
    body = f"""set -e
    cd {workspace}; test ! -e stale; mkdir build; echo built >build/out; test "$(env pwd -P)" = {workspace}
    mkdir {node.site}/own; cp s/n.py build/out {node.site}/own; echo x >>{node.site}/vllm/a.py
    echo x >{node.folder}/notes; rm {node.folder}/precious; test ! -e {node.folder}/precious
    """
    write_files(node.folder, {"precious": "kept"})
    before = snapshot(workspace)
    node.patch(shell(node, body, files={"s/n.py": "new"}, needs="s", at=str(workspace)))
    assert list(map(node.read, ("own/n.py", "own/out", "vllm/a.py"))) == ["new", "built\n", "A = 1\nx\n"]
    assert (node.folder / "precious").exists() and not (node.folder / "notes").exists()
    assert snapshot(workspace) == before
    node.patch(shell(node, f'test -e {node.site}/own || touch "$V/absent"'))
    assert (node.site / "vllm/absent").exists()


HABITS = """set -e
cd LIVE/core; chmod 700 ../a.py; cd - >/dev/null
ln -s LIVE/a.py soft; echo soft >>soft
ln LIVE/b.py LIVE/hard; echo hard >>LIVE/hard
mkdir -p LIVE/../own/1/2/3/4/5/6; cp -a LIVE/core LIVE/../own/1/2/3/4/5/6/; rm -r LIVE/../own/1/2
rmdir LIVE/core 2>/dev/null || mv LIVE/../../alias/vllm/core LIVE/../own/
install -m 755 LIVE/tool.sh LIVE/copy.sh; LIVE/copy.sh
sed -i s/first/1st/ LIVE/../own/core/c.py
tar -C LIVE -c b.py | tar -C LIVE/../own -x
cat <(echo piped) /dev/null >/dev/stdout | cat >LIVE/piped
python3 -c 'import os, shutil; shutil.copytree("LIVE/../own", "LIVE/tree"); print(os.path.realpath("soft"))' >LIVE/real
ls -l LIVE >/dev/null; found=$(find LIVE/ LIVE/../own -type f ! -name '*.pyc' | sort); echo "$found" >LIVE/found
"""


def test_it_leaves_what_it_would_leave_by_hand(node, either_way, tmp_path_factory):
    (node.folder / "alias").symlink_to("site")
    body, before = HABITS.replace("LIVE", f"{node.site}/vllm"), node.snapshot()
    pack = shell(node, body)
    assert node.patch(pack, check=True)["changed"] and node.snapshot() == before
    node.patch(pack)
    ours = {path: data for path, data in contents(node.site).items() if data is not None}
    node.patch()
    subprocess.run(["bash", "-c", body], cwd=tmp_path_factory.mktemp("by-hand"), check=True)
    assert ours == {path: data for path, data in contents(node.site).items() if data is not None}


def test_a_write_that_the_release_would_lack_is_refused_until_it_is_accepted(node, either_way, nothing_is_scratch):
    write_files(node.folder, {"etc/gone.conf": ""})
    body = f'touch "$V/n"; cd {node.folder}; mkdir lib empty; echo >lib/needed.so; rm etc/gone.conf'
    message = refusal(node.patch, shell(node, body, fail_on=[]))
    lines = [f"The release would lack its write to {node.folder}/{name}" for name in ("etc/gone.conf", "lib/needed.so")]
    assert yaml.safe_load(message[message.index("  accept:") :])["accept"] == lines
    assert node.patch(shell(node, body, accept=lines))["changed"]
    assert (node.folder / "etc/gone.conf").exists() and not (node.folder / "lib").exists()


def test_a_note_in_tmp_works_and_is_gone_afterwards(node, either_way):
    old, new = (f"/tmp/fleetops-test-{os.getpid()}-{name}" for name in ("old", "new"))
    with open(old, "w") as stream:
        stream.write("by hand")
    try:
        assert not node.patch(shell(node, f'echo 1 >{old}; echo 2 >{new}; cat {old} {new} >"$V/n"'))["warnings"]
        assert node.read("vllm/n") == "1\n2\n" and not os.path.exists(new)
        assert subprocess.check_output(["cat", old]) == b"by hand"
    finally:
        os.unlink(old)


def test_it_reaches_neither_a_server_nor_its_process_and_leaves_none(node, either_way):
    with socket.create_server(("127.0.0.1", 0)) as server, subprocess.Popen(["sleep", "60"]) as process:
        body = f"""exec 2>/dev/null
        echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]} || echo offline >>"$V/n"
        kill {process.pid} || echo apart >>"$V/n"
        setsid sleep 600 &
        """
        started = time.monotonic()
        node.patch(shell(node, body))
        alive = process.poll() is None
        process.kill()
    assert node.read("vllm/n") == "offline\napart\n" and alive and time.monotonic() - started < 60


def test_an_offline_pip_install_is_a_wheel_step(tmp_path, either_way):
    venv.create(tmp_path / "venv", symlinks=True)
    node = Node(tmp_path, tmp_path / "venv/bin/python", {"vllm/__init__.py": ""})
    (purelib,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (purelib / "pip").symlink_to(os.path.dirname(pytest.importorskip("pip").__file__))
    install(purelib, "lib", "1", {"lib/__init__.py": "", "lib/old.py": ""})
    wheel = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    built = write_wheel(tmp_path / "w", "lib", "2", {"lib/__init__.py": "2", "lib-2.dist-info/WHEEL": wheel})
    body = """set -e
    pip install --no-index --find-links=. lib==2
    python3 -c "import importlib.metadata as m, lib; open(lib.__file__, 'a').write(' ' + m.version('lib'))"
    """
    before = snapshot(purelib)
    pack = shell(node, body, files={f"s/{built.name}": built.read_bytes()}, needs="*.whl")
    node.patch(pack)
    assert (purelib / "lib/__init__.py").read_text() == "2 2" and not (purelib / "lib/old.py").exists()
    assert [info.name for info in purelib.glob("lib-*")] == ["lib-2.dist-info"]
    assert not node.patch(pack)["changed"]
    node.patch()
    assert snapshot(purelib) == before


def test_every_root_gets_what_the_script_makes_of_its_own_files(node, either_way):
    second = node.folder / "second"
    install(second, "vllm", "1.0", {**node.files, "vllm/b.py": "B = 22\n"})
    node.path.append(second)
    pack = shell(node, 'cp "$V/b.py" "$V/n"; echo x >>"$V/a.py"')
    node.patch(pack)
    assert (node.read("vllm/n"), (second / "vllm/n").read_text()) == ("B = 1\n", "B = 22\n")
    assert (second / "vllm/a.py").read_text() == "A = 1\nx\n" and not node.patch(pack)["changed"]


def test_a_change_of_the_model_is_taken_and_its_folder_is_not_written(node, either_way):
    hub = write_files(node.folder / "hub", {"blobs/1": "old", "model/config.json": "{}", "model/gone": ""})
    (hub / "model/template").symlink_to("../blobs/1")
    with open(hub / "model/weights", "wb") as weights:
        weights.truncate(job.LARGE + 1)
    before = snapshot(hub)
    body = 'cd "$MODEL_DIR"; echo " new" >>template; rm gone; test -s weights'
    __, files = planned(node, shell(node, body, edit("model:template", "old", "edited")), model=str(hub / "model"))
    assert files == {"model:/template": b"edited new\n", "model:/gone": None}
    assert planned(node, shell(node, body), model=str(hub / "model"))[1]["model:/template"] == b"old new\n"
    assert snapshot(hub) == before


def test_a_model_below_at_stays_visible(node, either_way):
    model = write_files(node.folder / "workspace/models/m", {"template": "old"})
    pack = shell(node, f"sed -i s/old/new/ {model}/template", at=str(node.folder / "workspace"))
    assert planned(node, pack, model=str(model))[1] == {"model:/template": b"new"}


@pytest.mark.parametrize(
    "line",
    [
        'echo "[WARN] kept the \\"old\\" one"',
        "cp absent.py . || true",
        "absent-program; true",
        "python3 -S -c 'def'; true",
        "echo 'k.so: FAILED' >/dev/stderr; echo done >/dev/stderr",
        r"printf '\e[31mError\e[0m in step 2\n'",
    ],
)
def test_printed_trouble_fails_the_step_until_it_is_accepted(node, either_way, line):
    before, body = node.snapshot(), f'touch "$V/n"\n{line}'
    message = refusal(node.patch, shell(node, body))
    assert node.snapshot() == before and not node.state.exists()
    accept = yaml.safe_load(message[message.index("  accept:") :])["accept"]
    assert node.patch({"path": str(shell(node, body)), "accept": accept})["changed"]
    assert "accept:" in refusal(node.patch, shell(node, body))


def test_fail_on_replaces_the_usual_words(node):
    quiet = 'touch "$V/n"; echo "cp errors.py -Werror, 0 errors, no warnings, vllm.error"'
    assert node.patch(shell(node, quiet))["changed"]
    assert "skipped it" in refusal(node.patch, shell(node, 'touch "$V/n"; echo skipped it', fail_on="skipped"))
    node.patch(shell(node, 'touch "$V/n"; echo ERROR', fail_on=[]))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("echo why; exit 3", "exited with 3:\n  why"),
        ("kill -TERM $$", "signal 15"),
        ("true", "changed nothing"),
        ('echo text >"$V/k.so"', "not an ELF"),
        ('ln -s . "$V/loop"', "link"),
        ("yes", "MiB at most"),
        ("sleep 600", "deadline"),
    ],
)
def test_a_failure_is_named(node, either_way, monkeypatch, body, expected):
    monkeypatch.setattr(job, "MAX_OUTPUT", 1 << 20)
    monkeypatch.setitem(job._DEADLINES, "shell", 1 if "sleep" in body else 60)
    assert expected in refusal(node.patch, shell(node, body))


def test_changes_need_pins_unless_the_step_says_where(node):
    install(node.site, "other", "1", {"other/__init__.py": "O"})
    body = 'echo x | tee -a "$V/a.py" >>"$(root other)/__init__.py"'
    assert sha("O") in refusal(node.patch, shell(node, body)) and not node.state.exists()
    assert sha("A = 1\n") in refusal(node.patch, shell(node, body, pinned="vllm", pins={}))
    assert node.patch(shell(node, body, pinned="vllm"))["changed"]


def test_a_script_saved_on_windows_runs(node):
    text = "\ufeff" + (START + 'echo x >"$V/n"\n').replace("\n", "\r\n")
    node.patch(node.pack({"shell": {"src": "run.sh"}}, files={"run.sh": text}))
    assert node.read("vllm/n") == "x\n"


def test_a_binary_that_is_only_rebuilt_is_no_new_release(node):
    def build(value, first=""):
        return shell(node, f"""{first}
        echo "int value = {value};" | g++ -x c -shared -g -Wl,--build-id=uuid - -o "$V/k.so"
        """)  # fmt: skip

    stamped = node.patch(build("$RANDOM$RANDOM % 99999"))["release"]
    for memo in node.state.glob("blobs/memo-*"):
        memo.unlink()
    assert node.patch(build("$RANDOM$RANDOM % 99999"))["release"] == stamped
    assert node.patch(build("$RANDOM$RANDOM % 99999", "# a comment"))["release"] == stamped
    assert node.patch(build(1))["changed"]
    assert not node.patch(build(1, "echo building"))["changed"]
    assert node.patch(build(2))["changed"]


def test_the_result_outlives_the_call_that_asked_for_it(node, either_way):
    pack = shell(node, "sleep 1; date +%s%N >$V/time")
    child = os.fork()
    if child == 0:
        try:
            node.patch(pack)
        finally:
            os._exit(0)
    wait_for((node.state / "script.lock").exists)
    time.sleep(0.3)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    wait_for(lambda: not (node.state / "script.lock").exists())
    ended = time.time_ns()
    node.patch(pack)
    assert int(node.read("vllm/time")) < ended


def test_imports_follow_what_the_script_wrote_and_can_leave_a_name_out(node):
    steps = [{"shell": {"src": "run.sh"}}]
    files = {"run.sh": START + 'touch "$V"/k_{a,b,c}.py'}
    pack = node.pack(*steps, files=files, imports=["vllm/k_*.py", "!vllm.k_b", "!vllm/*_c.py", "vllm.a"])
    assert planned(node, pack)[0].imports == ["vllm.k_a", "vllm.a"]
    assert "matches no module" in refusal(planned, node, node.pack(*steps, files=files, imports=["vllm/*.so"]))
    files["run.sh"] += '; echo "int plain;" | g++ -x c -shared - -o "$V/libplain.so"'
    assert planned(node, node.pack(*steps, files=files, imports=["?vllm/*.so", "?vllm/k_a*"]))[0].imports == [
        "vllm.k_a"
    ]
    copies = node.pack(put("vllm/x.py", ""), put("vllm/y.py", ""), imports=["vllm/*.py", "!vllm.x"])
    assert load(copies).packs[0]["imports"] == ["vllm.y"]


def test_a_link_between_two_folders_of_the_payload_stays_one(node, either_way):
    body = 'echo built >../engine/out; cat engine/out other/o >"$V/n"'
    pack = shell(node, body, files={"engine/e": "", "other/o": "copied"}, needs=["s", "engine"])
    for name in ("engine", "other"):
        (pack / "s" / name).symlink_to(f"../{name}")
    node.patch(pack)
    assert node.read("vllm/n") == "built\ncopied"


def test_it_gets_what_it_names_but_for_a_model(node):
    body = "# ../noted\n[ -d ../new ] && cp ./a.py /w/more/m.py ../sent/s.py ../absent /w/models/m/config.json ."
    named = ["more/m.py", "new/n.py", "s/a.py", "sent/s.py"]
    files = dict.fromkeys((*named, "noted/n.py", "models/m/config.json", "models/m/model.safetensors"), "")
    bundle = load(shell(node, body, files=files, needs="sent", needs_if_present=["absent"], at="/w"))
    assert sorted(bundle.packs[0]["steps"][0]["files"]) == sorted([*named, "s/run.sh"]) and not bundle.warnings


def test_a_link_that_leads_to_no_source_stays_one_unless_the_node_would_lack_its_end(node):
    pack, links = shell(node, "", needs="s"), {"s/dangling": "absent", "s/outside": sys.prefix, "s/loop": "."}
    for name, target in links.items():
        (pack / name).symlink_to(target)
    bundle = load(pack)
    assert bundle.packs[0]["steps"][0]["links"] == links and not bundle.warnings
    (pack / "s/beside").symlink_to(os.path.relpath(node.site, pack / "s"))
    assert "Put the file itself there" in refusal(load, pack)


def test_what_a_bare_import_prints_is_no_trouble_of_the_script(tmp_path, python, either_way):
    noise = "import os, sys; print(f'WARNING:tensorflow:{os.urandom(1)[0]}: Deprecation warnings', file=sys.stderr)\n"
    node = Node(tmp_path, python, {"vllm/__init__.py": noise})
    body = 'python3 -c "import vllm"; touch "$V/n"'
    assert node.patch(shell(node, body))["changed"]
    message = refusal(node.patch, shell(node, f"""echo 'print("WARNING: no kernel")' >>"$V/__init__.py"; {body}"""))
    assert yaml.safe_load(message[message.index("  accept:") :])["accept"] == ["WARNING: no kernel"]


@pytest.mark.parametrize("status", [0, 1])
def test_the_whole_output_of_a_failure_can_be_seen(node, status, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(node.folder))
    body = 'touch "$V/n"; seq -f "missing %g." {}; echo 16 checks FAILED; exit {}'
    message = refusal(node.patch, shell(node, body.format(100, status)))
    assert all(f"missing {number}." in message for number in range(1, 101))
    message = refusal(node.patch, shell(node, body.format(5000, status)))
    (log,) = node.folder.glob("*.log")
    assert str(log) in message and len(message.splitlines()) < 400 and len(log.read_text().splitlines()) == 5001


@pytest.mark.parametrize(
    "step", [{"at": "workspace"}, {"at": "/"}, {"args": "a b"}, {"args": [True]}, {"accept": [""]}]
)
def test_a_wrong_key_is_named(node, step):
    assert repr(*step) in refusal(load, shell(node, "", **step))


def test_a_link_of_the_payload_that_leads_nowhere_is_left_out_of_a_copy(node, either_way):
    pack = shell(node, 'cp -r ../engine "$V"', files={"engine/e.py": "", "other/o": ""}, needs=["engine", "other"])
    for name, target in {"dangling": "absent", "absolute": "/absent", "loop": ".", "other": "../other"}.items():
        (pack / "engine" / name).symlink_to(target)
    node.patch(pack)
    assert sorted(name for name in os.listdir(node.site / "vllm/engine") if name[0] != ".") == ["e.py"]


def test_the_nodes_model_stays_its_own_beside_a_file_of_the_payload(node):
    at = write_files(node.folder / "workspace", {"models/Q/config.json": "{}"})
    files = {"s/hook.py": f'A = "{at}/models/Q"\nB = "{at}/models/notes.py"\n', "models/notes.py": ""}
    pack = shell(node, 'cp hook.py "$V"', files=files, needs="s", at=str(at))
    model, notes = planned(node, pack, model=str(at / "models/Q"))[1]["vllm/hook.py"].decode().splitlines()
    assert model == f'A = "{at}/models/Q"' and "/payload-" in notes
