"""The wheel step."""

import subprocess
import zipfile

import pytest

from tests.support.pack_files import refusal
from tests.support.patch_node import edit, install, write_wheel

pytestmark = pytest.mark.usefixtures("quick")

OLD = {"lib/__init__.py": "V = 1\n", "lib/old/gone.py": "", "lib_helper.py": ""}
NEW = {"lib/__init__.py": "V = 2\n", "lib/new/here.py": "", "lib-2.0.data/purelib/lib/data.py": ""}


def wheel_pack(node, files=NEW, *after, **keys):
    pack = node.pack({"wheel": {"src": "*.whl"}}, *after, **keys)
    write_wheel(pack, "lib", "2.0", files)
    return pack


def version(node):
    command = [
        node.python,
        "-Bc",
        "import importlib.metadata as m; print(*(d.version for d in m.distributions(name='lib')))",
    ]
    return subprocess.check_output(command, env={"PYTHONPATH": str(node.site)}, text=True).strip()


@pytest.fixture(autouse=True)
def _old_version(node):
    install(node.site, "lib", "1.0", OLD)


def test_a_wheel_replaces_a_distribution_and_later_steps_need_no_pin(node):
    before = node.snapshot()
    packs = wheel_pack(node, NEW, edit("lib/__init__.py", "2", "3")), node.pack(requires={"packages": {"lib": "==2"}})
    node.patch(*packs)
    files = {path for path, (data, *_) in node.snapshot(False).items() if data is not None and path.startswith("lib")}
    assert files == {
        "lib/__init__.py",
        "lib/new/here.py",
        "lib/data.py",
        "lib-2.0.dist-info/METADATA",
        "lib-2.0.dist-info/RECORD",
    }
    assert (version(node), node.read("lib/__init__.py")) == ("2.0", "V = 3\n")
    assert not node.patch(*packs)["changed"]
    node.patch()
    assert node.snapshot() == before


def test_a_later_failure_leaves_the_old_version(node):
    before = node.snapshot()
    assert "does not occur" in refusal(node.patch, wheel_pack(node, NEW, edit("vllm/a.py", "absent", "")))
    assert node.snapshot() == before


@pytest.mark.parametrize("installed", ["1.0", "3.0"])
@pytest.mark.parametrize("again", [False, True])
def test_an_install_over_our_wheel_becomes_the_original(node, installed, again):
    pack = wheel_pack(node, {"lib/__init__.py": "V = 2\n", "lib/new.py": ""})
    node.patch(pack)
    install(node.site, "lib", installed, OLD if installed == "1.0" else {"lib/__init__.py": "V = 3\n"})
    theirs = node.snapshot(markers=False)
    if again:
        assert node.patch(pack)["drift"] and version(node) == "2.0"
    node.patch()
    assert (node.snapshot(), version(node)) == (theirs, installed)


def test_other_distributions_in_a_shared_namespace_stay(node):
    install(node.site, "lib", "1.0", {"space/lib/__init__.py": "1", "space/lib/old.py": ""})
    install(node.site, "sibling", "5", {"space/sibling/__init__.py": "s"})
    before = node.snapshot()
    node.patch(wheel_pack(node, {"space/lib/__init__.py": "2"}))
    assert node.read("space/sibling/__init__.py") == "s" and not (node.site / "space/lib/old.py").exists()
    node.patch()
    assert node.snapshot() == before


def test_a_wheel_does_not_overwrite_another_distribution_without_pins(node):
    assert "vllm/a.py" in refusal(node.patch, wheel_pack(node, {**NEW, "vllm/a.py": "theirs"}, pins={}))
    install(node.site, "careless", "1", {"tests/__init__.py": "", "tests/theirs.py": "t"})
    node.patch(wheel_pack(node, {**NEW, "tests/__init__.py": ""}))
    assert node.read("tests/theirs.py") == "t"


@pytest.mark.parametrize(
    ("member", "expected"),
    [
        ("../escape.py", "leaves its root"),
        ("/escape.py", "leaves its root"),
        ("lib-2.0.data/purelib/../../../escape.py", "leaves its root"),
        ("lib-2.0.data/scripts/tool", "outside the site folder"),
        ("lib/.fleetops-vllm.json", "cannot be a target"),
        ("json/__init__.py", "standard library"),
        ("other-1.dist-info/METADATA", "2 .dist-info folders"),
    ],
)
def test_members_that_cannot_be_installed(node, member, expected):
    assert expected in refusal(node.patch, wheel_pack(node, {**NEW, member: ""}))


def test_links_damage_and_foreign_platforms_are_refused(node):
    pack = wheel_pack(node)
    [file] = pack.glob("*.whl")
    link = zipfile.ZipInfo("lib/link")
    link.external_attr = 0o120777 << 16
    with zipfile.ZipFile(file, "a") as wheel:
        wheel.writestr(link, "/etc")
    assert "lib/link is a symbolic link" in refusal(node.patch, pack)
    file.write_bytes(file.read_bytes()[:-40])
    assert "not a sound wheel" in refusal(node.patch, pack)
    file.rename(pack / "lib-2.0-cp39-cp39-win_amd64.whl")
    assert "does not suit" in refusal(node.patch, pack)
