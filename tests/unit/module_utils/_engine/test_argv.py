import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._engine import argv

from tests.support.pack_files import refusal


def words(args):
    return argv.build("python", False, None, "127.0.0.1", 1, argv.normalise(args))[7:]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"a_b": True, "c": False, "d": None, "e": []}, ["--a-b"]),
        ({"--zero": 0, "share": 0.9, "empty": ""}, ["--empty", "", "--share", "0.9", "--zero", "0"]),
        ({"seed": -1}, ["--seed=-1"]),
        ({"names": ["a b", 2, {"k": None}]}, ["--names", "a b", "2", '{"k": null}']),
        ({"limit_mm.image_count": 2}, ["--limit-mm.image_count", "2"]),
        ({"a.on": True, "b.off": False, "c": True, "d.e": None}, ["--a.on", "true", "--b.off", "false", "--c"]),
        ({"a.sizes": [1, 2], "a.none": []}, ["--a.none", "[]", "--a.sizes", "[1, 2]"]),
        ({"-tp": 4, "pp": 2}, ["--pipeline-parallel-size", "2", "--tensor-parallel-size", "4"]),
        ({"-cc.use_x": False}, ["--compilation-config.use_x", "false"]),
        ({"-O3": True, "-dpm": True, "-seed": 1}, ["-O3", "-dpm", "--seed", "1"]),
    ],
)
def test_values_become_words(args, expected):
    assert words(args) == expected


@pytest.mark.parametrize(
    ("has_serve", "expected"),
    [
        (False, ["vllm.entrypoints.openai.api_server", "--model", "/m"]),
        (True, ["vllm.entrypoints.cli.main", "serve", "/m"]),
    ],
)
def test_the_entry_point_is_the_one_that_this_vllm_has(has_serve, expected):
    assert argv.build("python", has_serve, "/m", "::1", 1, {}) == [
        "python",
        "-m",
        *expected,
        "--host",
        "::1",
        "--port",
        "1",
    ]


def test_every_bad_flag_is_listed():
    message = refusal(argv.normalise, {"a_b": 1, "a-b": 2, "x y": 1, "config": "f", "z": "\0"})
    assert [text in message for text in ("twice", "not a flag's name", "part of the release", "NUL")] == [True] * 4


def test_a_short_flag_and_its_long_name_are_one_flag():
    assert "given twice" in refusal(argv.normalise, {"-tp": 2, "tensor_parallel_size": 4})
