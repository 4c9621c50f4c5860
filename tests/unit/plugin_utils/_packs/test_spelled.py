"""What bi100_script sends of a checkout beyond its `needs`, and which printed lines fail it."""

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._files import printed
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import limits

from tests.support.pack_files import load, write_files

OTHERS = ("more/a.py", "more/b.py", "vllm/__init__.py", "vllm/x.py", "models/Q/model.safetensors", "models/Q/a.json")


def loaded(tmp_path, script, files=()):
    own = {f"qwen3_6_scripts/{name}": text for name, text in {"patch_ops.sh": script, **dict(files)}.items()}
    write_files(tmp_path, {**dict.fromkeys(OTHERS, ""), **own})
    bundle = load({"name": "bi100_script", "payload": str(tmp_path)})
    step = bundle.packs[0]["steps"][0]
    return sorted(set(step["files"]) - set(own)), bundle.warnings, step


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ('ROOT=/workspace\n[ -d "$ROOT/more" ]', {}),
        ('ROOT="${ROOT:-/workspace}"\n[ -d "${ROOT}"/more ]', {}),
        ('ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"\nls "$ROOT/more"', {}),
        ('HERE=$(cd "$(dirname "$0")"; pwd)\nROOT=$(dirname "$HERE")\nls $ROOT/more', {}),
        ('HERE=$(dirname "$(readlink -f "$0")")\nls $HERE/../more', {}),
        ('ROOT=$(cd .. && pwd)\nls "$ROOT/more"', {}),
        ("cd /workspace\n[ -d more ]", {}),
        ("cd ..\nls ./more", {}),
        ("bash ./sub.sh", {"sub.sh": "[ -d /workspace/more ]"}),
        ("for each in step_*.sh; do . $each; done", {"step_1.sh": "bash deep/b.sh", "deep/b.sh": "ls ../more"}),
        ("cat hook.py >>$V/__init__.py", {"hook.py": 'sys.path.insert(0, "/workspace/more")'}),
        ("cp -r hooks $V", {"hooks/h.py": 'os.path.join("/workspace", "more")'}),
        ("python3 p.py", {"p.py": "import helper", "helper.py": 'TOP = Path("/workspace")\nTOP / "more"'}),
        ("python3 p.py", {"p.py": 'Path(__file__).resolve().parent.parent / "more"'}),
        ("python3 p.py", {"p.py": 'os.path.join(os.path.dirname(__file__), "..", "more")'}),
    ],
)
def test_a_folder_is_sent_whichever_code_names_it(tmp_path, script, files):
    assert loaded(tmp_path, script, files)[:2] == (["more/a.py", "more/b.py"], [])


@pytest.mark.parametrize(
    ("script", "files"),
    [
        ('VLLM_ROOT=/site/vllm\ncp a "$VLLM_ROOT/more" "$SITE/vllm"', {}),
        ("find . -name '*.py'", {"benchmark.py": 'open("/workspace/more/a.py")'}),
        ("cp hook.py $V", {"hook.py": '# /workspace/more\nA = "/workspace/models/Q", "/workspace/vllm", "/workspace"'}),
    ],
)
def test_the_rest_of_the_checkout_stays_behind(tmp_path, script, files):
    assert loaded(tmp_path, script, files)[:2] == ([], [])


def test_a_file_of_the_checkouts_own_vllm_brings_no_package_that_would_shadow_the_nodes(tmp_path):
    assert loaded(tmp_path, "sh sub.sh", {"sub.sh": "cp /workspace/vllm/x.py $V"})[0] == ["vllm/x.py"]


def test_what_is_too_large_is_named_and_refuses_no_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "UNLISTED_BYTES", 3)
    write_files(tmp_path, {"more/data": "large"})
    sent, (warning,), __ = loaded(tmp_path, "sh sub.sh", {"sub.sh": "ls /workspace/more"})
    assert not sent and "sub.sh names more, which is not sent" in warning


def test_which_lines_are_trouble(tmp_path):
    trouble = ["[warn] Import anchor not found", "[error] no module", "[FAIL] 3 checks", "cp: a: Permission denied"]
    healthy = [
        "W: Download is performed unsandboxed as root as file 'a' ... - pkgAcquire::Run (13: Permission denied)",
        "W: Some index files failed to download.",
        "[skip] already patched",
        "[ok] Replaced NotImplementedError",
        "[probe] qwen3_5.py: MISSING",
        "a.cu:1:2: warning: unused variable",
        "PASS: 16 FAIL: 0",
    ]
    step = loaded(tmp_path, "")[2]
    found = printed.suspects("\n".join(healthy + trouble), step["fail_on"])
    assert printed.unaccepted(found, step["accept"]) == trouble
