import pytest
from ansible_collections.fleetops.vllm.plugins.plugin_utils._inputs import limits
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import loader

from tests.support.pack_files import load, refusal, sha, write_files, write_pack

HEAD = "format: 1\nname: p\n"
MANIFEST = f"""{HEAD}steps:
  - edit:
      path: vllm/größe.py
      find: |
        one
        two
      replace: drei ä
    why: Because.
"""


@pytest.fixture
def typed(tmp_path):
    return lambda text: write_files(tmp_path / "p", {"pack.yml": text})


def test_every_key_reaches_the_node(tmp_path):
    check = {"name": "up", "request": {"path": "/health"}, "expect": ["status == `200`"]}
    folder = write_pack(
        tmp_path / "p",
        [{"append": {"path": "./vllm//a.py", "content": "x\n"}, "why": "W"}, {"delete": {"path": "vllm/old/"}}],
        pins={"vllm/a.py": "a"},
        requires={"packages": {"vllm": "== 0.6.3", "torch": None}, "platform": "corex"},
        env={"A": 1, "B": ""},
        imports=["vllm.a"],
        forbid_log="falling back, slowly",
        checks=[check],
    )
    bundle = load(folder)
    assert bundle.packs == [
        {
            "name": "p",
            "commit": None,
            "packages": {"vllm": "==0.6.3", "torch": ""},
            "platforms": ["corex"],
            "pins": {"vllm/a.py": [sha("a")]},
            "steps": [
                {
                    "kind": "append",
                    "label": "step 1 (append ./vllm//a.py)",
                    "why": "W",
                    "path": "vllm/a.py",
                    "sha": sha("x\n"),
                },
                {"kind": "delete", "label": "step 2 (delete vllm/old/)", "why": "", "path": "vllm/old"},
            ],
            "kernels": [],
            "imports": ["vllm.a"],
            "env": {"A": "1", "B": ""},
            "checks": [check],
            "forbid_log": ["falling back, slowly"],
            "require_log": [],
            "blobs": [sha("x\n")],
        }
    ]
    assert (bundle.sources, bundle.folders) == ({sha("x\n"): b"x\n"}, [folder])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_manifest_as_editors_save_it(typed, encoding, ending):
    step = load(typed(MANIFEST.replace("\n", ending).encode(encoding))).packs[0]["steps"][0]
    assert (step["path"], step["alternatives"]) == ("vllm/größe.py", [{"find": "one\ntwo\n", "replace": "drei ä"}])


@pytest.mark.parametrize("mode", ["0755", "755", '"0755"', "0o755"])
def test_modes_are_octal_however_they_are_typed(typed, mode):
    pack = load(typed(f"{HEAD}steps: [copy: {{content: '', dest: vllm/a, mode: {mode}}}]")).packs[0]
    assert pack["steps"][0]["files"][0]["mode"] == 0o755


def test_yaml_does_not_reinterpret_what_was_typed(typed):
    env = load(typed(HEAD + "env: {A: 010, B: 12:30, C: 2024-01-02, ON: 1_000, E: 0x10}")).packs[0]["env"]
    assert env == {"A": "010", "B": "12:30", "C": "2024-01-02", "ON": "1_000", "E": "0x10"}


def test_a_key_may_override_a_merged_one(typed):
    text = HEAD + "steps:\n- edit: &e {path: vllm/a, find: a, replace: b}\n- edit: {<<: *e, path: vllm/b}\n"
    assert [step["path"] for step in load(typed(text)).packs[0]["steps"]] == ["vllm/a", "vllm/b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "must be a mapping"),
        ("name: p", "'format' must be 1, found nothing"),
        (HEAD + "step: []", "pack.yml: unknown key 'step'. Did you mean 'steps'?"),
        (HEAD + "steps: [cpy: {}]", "pack.yml, step 1: unknown key 'cpy'. Did you mean 'copy'?"),
        (HEAD + "steps: [delete: {paht: a}]", "step 1 (delete): unknown key 'paht'. Did you mean 'path'?"),
        (HEAD + "steps: [{delete: {path: a}, edit: {}}]", "found edit and delete"),
        (HEAD + "steps: [delete: a]", "expected a mapping of keys to values, found 'a'"),
        (HEAD + "steps: {delete: a}", "'steps' must be a list"),
        (HEAD + "steps: []\nsteps: []", "line 4: the key 'steps' is already on line 3"),
        (HEAD + "steps: [edit: {path: vllm/a, find: a, replace: no}]", "'replace' must be text, found false"),
        (HEAD + "steps: [edit: {path: vllm/a, find: '', replace: a}]", "'find' is empty"),
        (HEAD + "steps: [edit: {path: vllm/a, find: a}]", "'replace' is missing"),
        (HEAD + "steps: [edit: {path: vllm/a, alternatives: []}]", "'alternatives' is empty"),
        (HEAD + "steps: [delete: {path: vllm/../../etc}]", "leaves its root"),
        (HEAD + "steps: [delete: {path: /etc/passwd}]", "leaves its root"),
        (HEAD + "steps: [copy: {content: a, dest: vllm/}]", "is a folder"),
        (HEAD + "steps: [copy: {content: a, dest: vllm/a, mode: u+x}]", "octal permissions"),
        (HEAD + "steps: [copy: {content: a, dest: vllm/a, mode: 4755}]", "octal permissions"),
        (HEAD + "steps: [diff: {src: a, strip: -1}]", "'strip' must be 0 or more"),
        (HEAD + "requires: {packages: {vllm: 0.6.3}}", "no version specifier"),
        (HEAD + "requires: {packages: {flash-attn: '>1'}}", "no import name"),
        (HEAD + "requires: {platform: [Corex]}", "Did you mean 'corex'?"),
        (HEAD + "env: {A: 1.10}", "Put it in quotes"),
        (HEAD + "env: {A=B: x}", "no variable name"),
        (HEAD + "imports: [vllm.corex_*]", "no module name"),
        (HEAD + "imports: [vllm/*.so]", "matches no module that this pack copies"),
        (HEAD + "checks: [{name: a}]", "pack.yml, check 1"),
        (f"```yaml\n{HEAD}```", "Markdown fence"),
        (HEAD + "steps:\n\t- a", "this line has a tab"),
        (HEAD + "env: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (HEAD + "env: {A: !!binary YQ==}", "not supported"),
        (HEAD + "env: {[a]: b}", "a key must be text"),
        (HEAD + "---\nname: q", "single document"),
        (HEAD + "env: &a {A: *a}", "inside its own anchor"),
        (HEAD.encode() + b"description: \xe4", "line 3: byte 0xe4"),
        (HEAD.encode("utf-16-le"), "unacceptable character #x0000"),
        (HEAD.encode("utf-16"), "Save the file as UTF-8"),
    ],
)
def test_mistakes_are_named(typed, text, expected):
    assert expected in refusal(load, typed(text))


def test_a_newer_format_is_the_only_complaint(typed):
    message = refusal(load, typed("format: 2\nname: p\nnovelty: 1"))
    assert "has format 2" in message and "Upgrade the collection" in message and "novelty" not in message


def test_every_problem_of_every_pack_at_once(tmp_path):
    first = write_pack(tmp_path / "a", [{"copy": {"src": "gone", "dest": "vllm/"}, "why": "Fetch it."}, {"x": 1}])
    second = write_pack(tmp_path / "b", files={"pins.sha256": "junk\n"}, imprts=[])
    message = refusal(load, first, second, tmp_path / "c")
    for part in ("gone does not exist", "Fetch it.", "unknown key 'x'", "pins.sha256, line 1", "'imprts'", "pack 3"):
        assert part in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#" * (limits.MANIFEST_BYTES + 1), "the limit is 1 MiB"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(45)), "expands to more"),
        ("a: &a " + "x" * 500_000 + "\nb: [" + "*a, " * 100 + "]", "expands to more"),
        ("a: " + "[" * 900, "nested more than"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(600)), "nested more than"),
    ],
    ids=["size", "aliases", "aliased text", "depth", "aliased depth"],
)
def test_limits(typed, text, expected):
    assert expected in refusal(load, typed(text))


def test_wildcard_imports_name_what_the_pack_copies(tmp_path):
    names = ["corex_a.so", "corex_b.cpython-310-x86_64-linux-gnu.so", "corex_c/__init__.py", "deep/d.so", "other.py"]
    steps = [{"copy": {"src": "lib", "dest": "vllm/"}}]
    folder = write_pack(
        tmp_path / "p", steps, {f"lib/{name}": "" for name in names}, imports=["vllm/*.so", "vllm/*/__init__.py"]
    )
    assert load(folder).packs[0]["imports"] == ["vllm.corex_a", "vllm.corex_b", "vllm.corex_c"]


def test_order_requirements_and_conflicts(tmp_path):
    base = write_pack(tmp_path / "base")
    top = write_pack(tmp_path / "top", requires={"packs": ["base"]})
    rival = write_pack(tmp_path / "rival", conflicts=["base"])
    assert [pack["name"] for pack in load(base, top).packs] == ["base", "top"]
    assert "requires base, which comes after it" in refusal(load, top, base)
    assert "requires base, which is not listed" in refusal(load, top)
    assert "base and rival conflict" in refusal(load, base, rival)
    assert "base and rival conflict" in refusal(load, rival, base)
    assert "base is listed twice" in refusal(load, base, write_pack(tmp_path / "copy", name="base"))


def test_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "SHIPPED", tmp_path / "shipped")
    monkeypatch.chdir(tmp_path)
    shipped, own = write_pack(tmp_path / "shipped/hot_path"), write_pack(tmp_path / "own")
    assert load("hot_path", "./own").folders == load({"name": "hot_path"}, {"path": "own"}).folders == [shipped, own]
    assert load().packs == []
    assert "Did you mean 'hot_path'?" in refusal(load, "hotpath")
    assert "write './own'" in refusal(load, "own")
    assert "ships with the collection" in refusal(load, {"name": "../own"})
    assert "Did you mean 'payload'?" in refusal(load, {"name": "hot_path", "paylod": "."})
    assert "found name and path" in refusal(load, {"name": "hot_path", "path": "own"})
    assert "is not a folder" in refusal(load, own / "pack.yml")
    assert "must be a list" in refusal(loader.load, "hot_path", str, str)


def test_a_folder_of_diffs_needs_no_manifest(tmp_path):
    diff = "--- a/vllm/a\n+++ b/vllm/a\n@@ -1 +1 @@\n-a\n+b\n"
    folder = write_files(tmp_path / "my fix", {"2.diff": diff, "1.patch": diff, "README.md": "", "pins.sha256": ""})
    pack = load(folder).packs[0]
    assert (pack["name"], [step["label"] for step in pack["steps"]]) == (
        "my_fix",
        ["step 1 (diff 1.patch)", "step 2 (diff 2.diff)"],
    )
    assert "and not extra.py" in refusal(load, write_files(folder, {"extra.py": ""}))
    assert "has pack.yaml" in refusal(load, write_files(folder, {"pack.yaml": ""}))
    assert "is no pack" in refusal(load, write_files(tmp_path / "empty", {}))
