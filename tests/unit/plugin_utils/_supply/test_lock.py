import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply import lock
from ansible_collections.fleetops.vllm.plugins.plugin_utils._supply.downloads import Target

from tests.support.pack_files import refusal
from tools.layout import RUNTIME_LOCKS

A, B = "a" * 64, "b" * 64
PLAIN = f"vllm==0.35.0 --hash=sha256:{A}\nmy-lib==1.0 --hash=sha256:{A} --hash=sha256:{B}\n"
COMPILED = f"""# uv pip compile
--index-url https://example.invalid/simple

My_Lib[extra] == 1.0 \\
    --hash=sha256:{B.upper()} \\
    --hash sha256:{A}
    # via vllm
vllm==0.35.0 \\
    --hash=sha256:{A}"""
NODE = {"python_version": "3.11", "platform_machine": "x86_64", "sys_platform": "linux"}


@pytest.fixture
def read(tmp_path):
    def reading(content, encoding="utf-8", name="lock.txt"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return lock.read(tmp_path / name)

    return reading


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_how_a_lock_is_written_does_not_name_its_environment(read, encoding, ending):
    assert read(COMPILED.replace("\n", ending), encoding).digest == read(PLAIN).digest


@pytest.mark.parametrize(("old", "new"), [("0.35.0", "0.35.1"), (B, "c" * 64), ("==1.0", "==1.0 ; os_name == 'nt'")])
def test_what_it_installs_does(read, old, new):
    assert read(PLAIN.replace(old, new)).digest != read(PLAIN).digest


@pytest.mark.parametrize(
    "wanted", ["./w/vllm-1+cpu-py3-none-any.whl", "vllm @ file://{}/w/vllm-1%2Bcpu-py3-none-any.whl"]
)
def test_paths_start_at_the_locks_folder(read, tmp_path, wanted):
    found = read(f"-f w\n{wanted.format(tmp_path)} --hash=sha256:{A}")
    assert found.sources == [f"--find-links file://{tmp_path}/w"]
    assert found.packages == [("vllm", "1+cpu", f"file://{tmp_path}/w/vllm-1%2Bcpu-py3-none-any.whl", None, [A])]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("torch==2", "line 3: torch needs the hash"),
        ("torch==2 --hash=md5:00", "torch needs the hash"),
        (f"torch>=2 --hash=sha256:{A}", "one exact version"),
        (f"torch==2.* --hash=sha256:{A}", "one exact version"),
        (f"torch @ git+https://example.invalid/torch --hash=sha256:{A}", "Nothing is built from source"),
        ("-r other.txt", "-r has no place"),
        ("-e .", "-e has no place"),
        ("[[packages]]", "is not NAME==VERSION"),
    ],
)
def test_what_is_not_locked_is_refused(read, content, expected):
    assert expected in refusal(read, PLAIN + content)


def test_markers_are_judged_by_the_node(read):
    both = read(
        "\n".join(f"vllm=={n} ; python_version {op} '3.10' --hash=sha256:{A}" for n, op in ((1, "<"), (2, ">")))
    )
    assert [package.version for package in both.selected({"python_version": "3.9"})] == ["1"]
    assert "has no vllm" in refusal(both.selected, {"python_version": "3.10"})
    assert "vllm twice" in refusal(read(f"{PLAIN}vllm==1 --hash=sha256:{A}").selected, NODE)


@pytest.mark.parametrize(
    ("tag", "suits"),
    [
        ("cp38-abi3-manylinux1_x86_64", True),
        ("cp311-cp311-manylinux_2_31_x86_64", True),
        ("cp311-cp311-manylinux_2_34_x86_64", False),
        ("cp312-cp312-manylinux2014_x86_64", False),
        ("py3-none-manylinux2014_aarch64", False),
    ],
)
def test_a_wheel_that_a_node_holds_counts_only_if_it_suits(read, tag, suits):
    chosen = Target(NODE, "cp311", "2.31").choose(read(PLAIN).packages, {B: f"my_lib-1.0-{tag}.whl"})
    assert chosen == ({"my-lib": B} if suits else {})


@pytest.mark.parametrize("path", sorted(RUNTIME_LOCKS.glob("*.txt")), ids=lambda path: path.name)
def test_the_shipped_locks_are_read_whole(path):
    assert len(lock.read(path).selected(NODE)) == path.read_text().count("==")
