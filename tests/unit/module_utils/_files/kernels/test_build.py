import base64
import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels.cache import Cache
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import machine
from ansible_collections.fleetops.vllm.plugins.module_utils._store import parcels
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store

from tests.support.kernels import ANSWER, LIBRARY, Bench
from tests.support.nodes import corex_image, program, write

pytestmark = pytest.mark.slow


def command(folder, script, env=None, python=sys.executable, **changes):
    """A user's own build, which is to leave out.bin."""
    kernel = {
        "name": "own",
        "command": ["./build.sh"],
        "inputs": ["build.sh"],
        "outputs": [{"src": "out*.bin", "dest": "demo/out.bin", "load": "none"}],
        **changes,
    }
    return Bench(folder, kernel, {"build.sh": f"#!/bin/sh\n{script}\n", "undeclared.h": ""}, env, python)


def binary(bench):
    return Path(bench.cache.file(bench.key, bench.build()["files"][0]["sha"]))


def test_sources_are_compiled_and_linked(tmp_path):
    files = {
        "one/a.cpp": '#include "b.h"\nextern "C" int answer() { return half() * FACTOR; }',
        "two/a.cpp": "int half() { return 21; }",
        "include/b.h": "int half();",
    }
    kernel = {**LIBRARY, "sources": ["*/a.cpp"], "headers": ["include"], "flags": ["-DFACTOR=2"]}
    assert ctypes.CDLL(str(binary(Bench(tmp_path, kernel, files)))).answer() == 42


def test_corex_builds_for_every_card_in_the_node(tmp_path):
    corex = corex_image(tmp_path)
    write(corex / "bin/ixsmi.csv", "0, Iluvatar BI-V100, 1, 1, 1, 30 C\n1, Iluvatar BI-V150, 1, 1, 1, 30 C\n")
    files = {"a.cu": 'extern "C" int answer() { return ARCH_ivcore10 + ARCH_ivcore11; }'}
    bench = Bench(tmp_path, {**LIBRARY, "sources": ["a.cu"]}, files, {"COREX_HOME": str(corex)})
    assert ctypes.CDLL(str(binary(bench))).answer() == 2


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_for_two_architectures(tmp_path):
    files = {
        "a.cu": '__global__ void one(int* x) { *x = 1; }\nextern "C" void launch(int* x) { one<<<1, 1>>>(x); }',
        "b.cpp": ANSWER,
    }
    kernel = {**LIBRARY, "sources": ["a.cu", "b.cpp"], "exports": ["launch", "answer"]}
    bench = Bench(tmp_path, kernel, files, toolchain="nvcc", arch="8.0,9.0")
    bench.check()
    code = binary(bench).read_bytes()
    assert b"sm_80" in code
    assert b"sm_90" in code


def test_a_failure_has_the_compilers_first_error_and_stores_nothing(tmp_path):
    source = "int a = first_mistake;\n" + "".join(f"int b{n} = later{n};\n" for n in range(30))
    bench = Bench(tmp_path, LIBRARY, {"a.cpp": source})
    with pytest.raises(FleetError, match=r"(?s)Kernel example was not built.*a\.cpp:1:9: error: .first_mistake"):
        bench.build()
    assert os.listdir(bench.cache.folder) == ["locks"]


def test_an_optional_failure_is_a_result_and_is_not_repeated(tmp_path):
    bench = command(tmp_path, f"echo run >>{tmp_path}/runs; echo no luck; exit 3", optional=True)
    assert bench.build() == bench.build() == bench.cache.result(bench.key)
    assert bench.build()["files"] == []
    assert "exited with 3:\nno luck" in bench.build()["error"]
    assert (tmp_path / "runs").read_text() == "run\n"


def test_an_optional_kernel_needs_no_compiler(tmp_path):
    bench = Bench(tmp_path, {**LIBRARY, "optional": True}, {"a.cpp": ANSWER}, {"CXX": "absent++"})
    assert "no host compiler" in bench.check()["error"]


@pytest.mark.parametrize(
    "death", ["exit 137", "kill -9 $$", "echo 'g++: fatal error: Killed signal terminated program cc1plus'; exit 1"]
)
def test_a_killed_compiler_names_memory_and_the_old_binary_stays(tmp_path, monkeypatch, death):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(machine, "available_mib", lambda: 16384)
    old = binary(command(tmp_path, "echo $MAX_JOBS >out.bin"))
    with pytest.raises(FleetError, match="out of memory: 16384 MiB were available for 5 job"):
        command(tmp_path, f"echo half >out.bin; {death}", ends_with_gpu_test=True).build()
    assert old.read_text() == "5\n"


def test_a_command_sees_only_its_inputs_and_no_secret(tmp_path):
    script = 'echo "$(ls) $PYTHON [$VLLM_API_KEY$CXXFLAGS] $OWN" >made; rm build.sh; mv made out.bin'
    bench = command(tmp_path, script, {"VLLM_API_KEY": "secret", "CXXFLAGS": "-O0"})
    bench.planned["env"]["OWN"] = "set"
    assert binary(bench).read_text() == f"build.sh {sys.executable} [] set\n"
    assert sorted(os.listdir(tmp_path / "pack")) == ["build.sh", "pack.yml", "undeclared.h"]


def test_a_glob_goes_to_each_folder(tmp_path):
    outputs = [{"src": "build/*.so", "dest": ["demo/build/", "./"], "load": "none"}]
    result = command(tmp_path, "mkdir build; touch build/a.so build/b.so build/a.o", outputs=outputs).build()
    assert [file["path"] for file in result["files"]] == ["demo/build/a.so", "a.so", "demo/build/b.so", "b.so"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo nothing to do", r"left no out\*\.bin. It said: nothing to do"),
        ("touch out1.bin out2.bin", r"matches out1\.bin, out2\.bin"),
        ("touch out.bin; exit 1", "exited with 1"),
    ],
)
def test_a_command_must_succeed_and_leave_its_outputs(tmp_path, script, message):
    with pytest.raises(FleetError, match=message):
        command(tmp_path, script).build()


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_final_gpu_test_may_fail_only_without_a_gpu(tmp_path, has_gpu):
    corex = corex_image(tmp_path)
    write(corex / "bin/ixsmi.csv", "0, Iluvatar BI-V100, 1, 1, 1, 30 C\n" * has_gpu)
    kernel = {
        "name": "own",
        "command": "touch out.so; exit 1",
        "inputs": ["a.cu"],
        "outputs": [{"src": "out.so", "dest": "demo/"}],
        "ends_with_gpu_test": True,
        "optional": True,
    }
    result = Bench(tmp_path, kernel, {"a.cu": ""}, {"COREX_HOME": str(corex)}, arch="ivcore10").build()
    assert (bool(result["error"]), len(result["files"])) == (has_gpu, not has_gpu)


def test_a_build_finds_ninja_beside_the_interpreter_whatever_the_path(tmp_path):
    program(tmp_path / "venv/bin/ninja", "echo from the venv")
    python = program(tmp_path / "venv/bin/python", f'exec {sys.executable} "$@"')
    assert (
        binary(command(tmp_path, "ninja >out.bin", {"PATH": "/usr/bin:/bin"}, python)).read_text() == "from the venv\n"
    )


def test_a_missing_ninja_is_named(tmp_path):
    python = program(tmp_path / "bin/python", f'exec {sys.executable} "$@"')
    bench = command(tmp_path, "echo Ninja is required to load C++ extensions; exit 1", {"PATH": "/none"}, python)
    with pytest.raises(FleetError, match=r"There is no ninja in .*Install ninja-build"):
        bench.build()


def test_two_builds_at_once_compile_once(tmp_path):
    bench = command(tmp_path, f"echo run >>{tmp_path}/runs; sleep 0.2; echo $$ >out.bin")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: bench.build(), range(2))
    assert first == second
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_running_build_is_respected_and_a_killed_one_is_cleared_away(tmp_path):
    started, release = tmp_path / "started", tmp_path / "release"
    os.mkfifo(started)
    os.mkfifo(release)
    waiting = f"echo half >out.bin; echo >{started}; read _ <{release}"
    bench = command(tmp_path, f"if [ -p {started} ]; then {waiting}; else echo whole >out.bin; fi")
    builder = multiprocessing.get_context("fork").Process(target=bench.build)
    builder.start()
    try:
        started.read_text()
        bench.cache.collect(keep=set())
        assert len(list(Path(bench.cache.folder).glob("*/src/out.bin"))) == 1
        builder.kill()
        builder.join()
        started.unlink()
        assert bench.cache.result(bench.key) is None
        assert binary(bench).read_text() == "whole\n"  # while the orphaned compiler still runs
        assert sorted(os.listdir(bench.cache.folder)) == [bench.key, "locks"]
    finally:
        builder.kill()
        subprocess.run(["sh", "-c", f"echo >{release}"], timeout=60, check=True)


def test_a_damaged_binary_is_built_again(tmp_path):
    bench = command(tmp_path, "echo whole >out.bin")
    binary(bench).write_text("rot")
    assert bench.cache.result(bench.key) is None
    assert binary(bench).read_text() == "whole\n"


class TestTransfer:
    @pytest.fixture
    def bench(self, tmp_path):
        bench = command(tmp_path, "echo whole >out.bin")
        bench.build()
        return bench

    @pytest.fixture
    def other(self, tmp_path):
        return Cache(str(tmp_path / "other"))

    @pytest.fixture
    def receive(self, tmp_path, other):
        def receive(key, exported):
            (tmp_path / "parcel").write_bytes(base64.b64decode(exported))
            with Store(str(tmp_path / "state")).blobs() as blobs:
                other.receive(key, str(tmp_path / "parcel"), blobs)

        return receive

    def test_another_node_gets_the_same_entry_and_collects_it(self, bench, other, receive):
        receive(bench.key, bench.cache.export(bench.key))
        assert other.result(bench.key) == bench.build()
        other.collect(keep={bench.key})
        assert other.keys() == [bench.key]
        other.collect(keep=set())
        assert os.listdir(other.folder) == ["locks"]

    def test_a_parcel_that_was_cut_off_is_refused(self, bench, receive):
        with pytest.raises(FleetError, match="damaged in transfer"):
            receive(bench.key, bench.cache.export(bench.key)[:200])

    def test_another_keys_parcel_is_refused(self, bench, receive):
        with pytest.raises(FleetError, match=r"kernel 0+ is not whole"):
            receive("0" * 64, bench.cache.export(bench.key))

    @pytest.mark.parametrize(("content", "said"), [(b"rot", "does not match its hash"), (None, "is not whole")])
    def test_a_binary_that_differs_from_its_record_is_refused(self, bench, other, receive, content, said):
        sources = {binary(bench).name: content} if content else {}
        with pytest.raises(FleetError, match=said):
            receive(bench.key, parcels.for_others({bench.key: bench.build()}, sources))
        assert other.keys() == []
