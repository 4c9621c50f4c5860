"""A node's files are a function of the vendor's bytes and the list of packs, whatever came before."""

import os

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.pack_files import write_files
from tests.support.patch_node import Node, delete, emptied, put, seeded, snapshot, write_wheel

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

VENDOR = {
    "vllm/__init__.py": "",
    "vllm/a": ("a\n", 0o640),
    "vllm/d/b": ("b\n", 0o755),
    "vllm/d/e/c": ("c\n", 0o444),
    "vllm/private/p": "p\n",
    "module.py": "m\n",
}
FOLDERS = ["vllm/d", "vllm/d/e", "vllm/n", "vllm/private", "fresh"]
NEW = ["vllm/a/x", "vllm/d/e/c/y", "vllm/n/e/w", "vllm/empty/z", "fresh/__init__.py", "fresh/sub/f", "lone.py"]
PATHS = st.sampled_from([*list(VENDOR)[1:], *FOLDERS, *NEW])
CONTENT = st.sampled_from(["", "a\n", "other\n"])
STEPS = st.one_of(
    st.builds(put, PATHS, CONTENT, mode=st.sampled_from([None, "0644", "0700"])),
    st.builds(delete, PATHS),
    st.builds(lambda path: {"append": {"path": path, "content": "more\n"}}, PATHS),
)


def modelled(files, step):
    """The files after `step`, or None if it must be refused."""
    [(kind, body)] = step.items()
    path = body.get("path") or body["dest"]
    below = [name for name in files if name.startswith(f"{path}/")]
    if kind == "delete":
        return (
            {name: file for name, file in files.items() if name not in (path, *below)}
            if path in files or below
            else None
        )
    if kind == "append":
        return {**files, path: (files[path][0] + b"more\n", files[path][1])} if path in files else None
    if below or any(path.startswith(f"{name}/") for name in files):
        return None
    mode = int(body["mode"], 8) if body["mode"] else files.get(path, (b"", 0o644))[1]
    return {**files, path: (body["content"].encode(), mode)}


def files_of(node):
    return {path: (data, mode & 0o777) for path, (data, mode, *_) in node.snapshot(False).items() if data is not None}


def vendor_node(folder, python):
    node = Node(emptied(folder), python, VENDOR)
    (node.site / "vllm/empty").mkdir()
    (node.site / "vllm/private").chmod(0o750)
    if os.geteuid() == 0:
        for path in ("vllm/a", "vllm/d/e"):
            os.chown(node.site / path, 1234, 5678)
    return node


@seeded(60)
@given(st.lists(st.lists(st.lists(STEPS, min_size=1, max_size=5), max_size=2), min_size=1, max_size=5), st.booleans())
@example([[[put("fresh/x", "", mode=None)]], [[put("fresh", "", mode=None)]], [[put("fresh/y", "", mode=None)]]], False)
@example([[[delete("module.py"), put("module.py/x", "", mode=None)]], [[put("module.py", "", mode=None)]]], False)
def test_any_sequence_of_pack_lists_then_none(tmp_path, python, sequence, keep_bad_steps):
    node = vendor_node(tmp_path, python)
    pristine, vendor = node.snapshot(), files_of(node)
    for packs in sequence:
        expected, folders, valid = vendor, [], True
        for steps in packs:
            kept = []
            for step in steps:
                after = modelled(expected, step)
                if after is not None or (keep_bad_steps and len(kept) == 2):
                    kept.append(step)
                    expected, valid = after or expected, valid and after is not None
            folders.append(node.pack(*kept))
        if valid:
            predicted = node.patch(*folders, check=True)["changes"]
            assert node.patch(*folders, keep_releases=1)["changes"] == predicted
            assert files_of(node) == expected
            assert not node.patch(*folders, keep_releases=1)["changed"]
        else:
            before = node.snapshot(), snapshot(node.state)
            with pytest.raises(FleetError):
                node.patch(*folders)
            assert (node.snapshot(), snapshot(node.state)) == before
    node.patch()
    assert node.snapshot() == pristine


WHEELS = {
    "0.9": {"vllm/__init__.py": "old", "vllm/d": "a file now", "side/__init__.py": ""},
    "1.0": {"vllm/__init__.py": "rebuilt", "vllm/a/x": "a folder now", "module.py": "m2"},
    "2.0": {"vllm/__init__.py": "new", "vllm/d/b": "b\n", "lone.py": ""},
}


@seeded(15)
@given(
    st.lists(st.tuples(st.lists(st.sampled_from(sorted(WHEELS)), max_size=2), st.booleans()), min_size=1, max_size=4)
)
@example([(["0.9", "2.0"], False)])
def test_any_sequence_of_wheels_then_none(tmp_path, python, sequence):
    node = vendor_node(tmp_path, python)
    pristine, vendor = node.snapshot(), files_of(node)
    for versions, then_copy in sequence:
        pack = node.pack(*({"wheel": {"src": f"*-{v}-*.whl"}} for v in versions), *[put("vllm/n", "n")] * then_copy)
        for version, files in WHEELS.items():
            write_wheel(write_files(pack, {}), "vllm", version, files)
        node.patch(pack)
        found = {path: data for path, (data, _) in files_of(node).items()}
        expected = {path: data for path, (data, _) in vendor.items()}
        if versions:
            info = f"vllm-{versions[-1]}.dist-info"
            expected = {path: data.encode() for path, data in WHEELS[versions[-1]].items()}
            expected.update({f"{info}/{name}": found.get(f"{info}/{name}") for name in ("METADATA", "RECORD")})
        assert found == {**expected, **({"vllm/n": b"n"} if then_copy else {})}
        again = node.patch(pack)
        assert (again["changed"], again["drift"]) == (False, [])
    node.patch()
    assert node.snapshot() == pristine
