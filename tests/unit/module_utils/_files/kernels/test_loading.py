import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError

from tests.support.kernels import ANSWER, LIBRARY, Bench
from tests.support.nodes import install, write
from tools.layout import VENDOR_PYTHON

pytestmark = pytest.mark.slow

MODULE = {"name": "example", "sources": ["a.cpp"], "dest": "demo/_example.so", "uses": ["python"]}
SELF_TEST = "import ctypes, demo\nassert ctypes.CDLL(demo.__path__[0] + '/libexample.so').answer() == 42, 'wrong'\n"
AT_LOAD = "#include <signal.h>\n#include <unistd.h>\n__attribute__((constructor)) static void start() { %s; }"


def extension(name, code=""):
    return f"""#include <Python.h>
        {code}
        static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}"}};
        PyMODINIT_FUNC PyInit_{name}() {{ return PyModule_Create(&definition); }}"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ANSWER.replace("answer", "other"), "libexample.so lacks answer"),
        ('int absent(); extern "C" int answer() { return absent(); }', "does not load: .*undefined symbol"),
        (AT_LOAD % "raise(SIGSEGV)", r"While loading demo/libexample\.so, .* killed by signal 11"),
        (AT_LOAD % "_exit(0)", "ended the process that loaded it"),
        (ANSWER.replace("42", "41"), r"(?s)failed its self-test.*AssertionError: wrong"),
    ],
)
def test_a_bad_kernel_is_caught(tmp_path, source, message):
    bench = Bench(tmp_path, {**LIBRARY, "exports": ["answer"], "self_test": "demo.test"}, {"a.cpp": source})
    write(bench.site / "demo/test.py", SELF_TEST)
    with pytest.raises(FleetError, match=message):
        bench.check()


def test_a_kernel_that_hangs_meets_the_deadline(tmp_path):
    with pytest.raises(FleetError, match="ran past its deadline"):
        Bench(tmp_path, LIBRARY, {"a.cpp": AT_LOAD % "sleep(600)"}).check(timeout=0.3)


def test_the_self_test_can_be_put_off(tmp_path):
    bench = Bench(tmp_path, {**LIBRARY, "self_test": "demo.test"}, {"a.cpp": ANSWER})
    write(bench.site / "demo/test.py", f"{SELF_TEST}open({str(tmp_path / 'ran')!r}, 'w')")
    bench.check(self_test=False)
    assert not (tmp_path / "ran").exists()
    bench.check()
    assert (tmp_path / "ran").exists()


def test_a_module_must_carry_its_files_name(tmp_path):
    with pytest.raises(FleetError, match="PyInit__example"):
        Bench(tmp_path, MODULE, {"a.cpp": extension("other")}).check()


def test_torch_is_imported_first(tmp_path):
    bench = Bench(tmp_path, LIBRARY, {"a.cpp": ANSWER})
    install(bench.site, "torch", "2.1.0")
    with pytest.raises(FleetError, match="While importing torch"):
        bench.check()


def test_preload_shares_a_modules_symbols(tmp_path):
    Bench(tmp_path, {**MODULE, "dest": "vendor.so"}, {"a.cpp": extension("vendor", ANSWER)}).check()
    files = {"a.cpp": extension("_example", 'extern "C" int answer(); int value = answer();')}
    with pytest.raises(FleetError, match="undefined symbol: answer"):
        Bench(tmp_path, MODULE, files).check()
    assert Bench(tmp_path, {**MODULE, "preload": ["vendor"]}, files).check()["error"] is None


@pytest.mark.skipif(not VENDOR_PYTHON.exists(), reason="needs the environment with torch")
def test_a_kernel_links_against_the_real_torch(tmp_path):
    """std::string crosses into torch's library here, so the wrong C++ ABI would leave a symbol undefined."""
    source = '#include <c10/core/Device.h>\nextern "C" int answer() { return c10::Device("cpu:42").index() + 42; }'
    kernel = {**LIBRARY, "uses": ["torch"], "exports": ["answer"], "flags": ["-O0"]}
    bench = Bench(tmp_path, kernel, {"a.cpp": source}, python=VENDOR_PYTHON)
    assert bench.check()["error"] is None
    other_abi = ["-O0", f"-D_GLIBCXX_USE_CXX11_ABI={int(not bench.facts['torch']['cxx11_abi'])}"]
    with pytest.raises(FleetError, match="undefined symbol"):
        Bench(tmp_path, {**kernel, "flags": other_abi}, {"a.cpp": source}, python=VENDOR_PYTHON).check()
