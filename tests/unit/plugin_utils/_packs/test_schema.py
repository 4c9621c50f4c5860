import copy
import functools
import operator
import re

import pytest
import yaml
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import loader
from jsonschema import Draft7Validator

from tests.support.clones import ROOT
from tests.support.pack_files import load, refusal, write_files
from tests.support.pack_schema import SCHEMA, complaints

HEAD = "format: 1\nname: p\n"
# Has every key of the schema.
FULL = yaml.safe_load("""
format: 1
name: full
description: Everything.
requires: {packages: {vllm: "==0.6.3"}, packs: [], platform: [cpu], payload: A checkout.}
includes: [honor_host]
conflicts: [rival]
follows: {src: a.py, sha256: [e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855], instead: other}
steps:
  - {copy: {src: a.py, dest: vllm/, mode: "0755", optional: false}, why: Because.}
  - copy: {content: "", dest: vllm/b.py}
  - copy: {checksums: SHA256SUMS, dest: vllm/}
  - template: {src: a.py, dest: vllm/c.py, mode: 644}
  - edit: {path: vllm/a.py, find: a, replace: b}
  - edit: {path: vllm/a.py, alternatives: [{find: a, replace: ""}]}
  - append: {path: vllm/a.py, content: a}
  - append: {path: vllm/a.py, src: a.py}
  - delete: {path: vllm/old}
  - diff: {src: a.diff, exclude: [tests/*], strip: 1, directory: vllm}
  - script: {src: a.py, needs: [a.h], packages: [torch], args: [a, 1], env: {A: b}}
  - shell: {src: a.py, needs: [a.h], packages: [torch], args: [a], env: {A: b},
      needs_if_present: [absent], at: /w, fail_on: [a], accept: [b], pinned: [c]}
  - wheel: {src: a-1-py3-none-any.whl}
kernels:
  - {name: one, toolchain: [host], uses: [torch], preload: [a.b], self_test: a.c, optional: false, env: {A: b},
     dest: vllm/one.so, load: module, exports: [f], sources: [a.cpp], headers: [a.h], link_flags: [-s],
     flags: {host: [-O2], nvcc: [-O1], corex: -O0}}
  - {name: two, command: make, inputs: [a.cpp], ends_with_gpu_test: true,
     outputs: [{src: two.so, dest: [vllm/], load: library, exports: [f]}]}
imports: [vllm.a]
env: {A: b}
forbid_log: [slow path]
require_log: [fast path]
checks:
  - {name: a, description: A., when: has_key, expect: [status], request: {path: /, method: PUT, body: {}, auth: false}}
  - {name: b, expect: [status], requests: {first: {path: /, raw: a}}}
  - {name: c, expect: [processes], inspect: processes}
  - {name: d, command: [my-eval, --quick], timeout: 600}
""")
EMPTY_SHA = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
FILES = {
    **dict.fromkeys(("a.py", "a.h", "a.cpp", "a-1-py3-none-any.whl"), ""),
    "SHA256SUMS": f"{EMPTY_SHA}  a.py\n",
    "a.diff": "--- a/vllm/a\n+++ b/vllm/a\n@@ -1 +1 @@\n-a\n+b\n",
}


def places(value, place=()):
    """The path to each value below this one."""
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*place, key)
        yield from places(child, (*place, key))


def at(value, place):
    return functools.reduce(operator.getitem, place, value)


def entry(folder, manifest):
    write_files(folder, {**FILES, "pack.yml": yaml.safe_dump(manifest)})
    return {"path": str(folder), "payload": str(folder)}


KEYS = [place for place in places(SCHEMA) if place[-2:-1] == ("properties",) and "oneOf" not in place]


def test_the_schema_is_one_and_describes_every_key():
    Draft7Validator.check_schema(SCHEMA)
    assert [place for place in KEYS if not at(SCHEMA, place).get("description")] == []


@pytest.mark.parametrize(
    "file", sorted([*loader.SHIPPED.glob("*/pack.yml"), *ROOT.glob("molecule/*/packs/*/pack.yml")])
)
def test_our_own_packs_pass(file):
    assert complaints(yaml.safe_load(file.read_text())) == []


def test_the_manuals_examples_pass():
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("packs.md", "kernels.md"))
    blocks = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL))
    examples = [block for block in blocks if block and {"steps", "kernels"} & set(block)]
    assert examples
    assert [complaints({"format": 1, "name": "p", **example}) for example in examples] == [[]] * len(examples)


def test_the_full_manifest_has_every_key_and_passes_both(tmp_path):
    assert {place[-1] for place in KEYS} - {place[-1] for place in places(FULL)} == set()
    assert complaints(FULL) == []
    assert load(entry(tmp_path, FULL)).packs[-1]["name"] == "full"


@pytest.mark.slow
def test_both_refuse_a_value_of_the_wrong_type_under_any_key(tmp_path):
    """A key that is defined and never read would be in the schema, and unknown to the validator."""
    for place in places(FULL):
        if place != ("checks", 0, "description"):  # may be anything
            manifest = copy.deepcopy(FULL)
            at(manifest, place[:-1])[place[-1]] = 1.5
            assert complaints(manifest), place
            assert "pack.yml" in refusal(load, entry(tmp_path, manifest)), place


@pytest.mark.parametrize(
    "text",
    [
        "name: p",
        "format: 1",
        "format: 2\nname: p",
        "format: 1\nname: my fix",
        HEAD + "step: []",
        HEAD + "steps: {delete: {path: a}}",
        HEAD + "steps: [cpy: {}]",
        HEAD + "steps: [why: Nothing.]",
        HEAD + "steps: [{delete: {path: a}, append: {path: a, content: a}}]",
        HEAD + "steps: [delete: {paht: a}]",
        HEAD + "steps: [delete: {path: /usr/lib/vllm/a.py}]",
        HEAD + "steps: [delete: {path: vllm/../../a.py}]",
        HEAD + "steps: [delete: {path: a, why: Indented too far.}]",
        HEAD + "steps: [edit: {path: a, find: a}]",
        HEAD + "steps: [edit: {path: a, find: '', replace: a}]",
        HEAD + "steps: [edit: {path: a, find: a, replace: no}]",
        HEAD + "steps: [edit: {path: a, alternatives: []}]",
        HEAD + "steps: [edit: {path: a, find: a, replace: b, alternatives: [{find: a, replace: b}]}]",
        HEAD + "steps: [copy: {dest: a}]",
        HEAD + "steps: [copy: {src: a.py, content: a, dest: a}]",
        HEAD + "steps: [copy: {content: a, dest: a, mode: u+x}]",
        HEAD + "steps: [copy: {content: a, dest: a, mode: 4755}]",
        HEAD + "steps: [diff: {src: a.diff, strip: -1}]",
        HEAD + "requires: {packages: {vllm: 0.6.3}}",
        HEAD + "requires: {packages: {flash-attn: '>1'}}",
        HEAD + "requires: {platform: [Corex]}",
        HEAD + "env: {A: 1.10}",
        HEAD + "env: {A=B: x}",
        HEAD + "kernels: [{name: a, sources: [a.cpp]}]",
        HEAD + "kernels: [{name: a, sources: [a.cpp], dest: a.so, toolchain: gcc}]",
        HEAD + "kernels: [{name: a, sources: [a.cpp], dest: a.so, flags: {nvc: []}}]",
        HEAD + "kernels: [{name: a, sources: [a.cpp], dest: a.so, self_test: tests/run.py}]",
        HEAD + "kernels: [{name: a, command: make, inputs: [a.cpp], outputs: []}]",
        HEAD + "checks: [{name: a, expect: [status]}]",
        HEAD + "checks: [{name: a, expect: [], request: {path: /}}]",
        HEAD + "checks: [{name: a, expect: [status], request: {path: health}}]",
    ],
)
def test_both_refuse_a_typical_mistake(tmp_path, text):
    assert complaints(yaml.safe_load(text))
    assert "pack.yml" in refusal(load, write_files(tmp_path, {**FILES, "pack.yml": text}))
