"""Small wheels, the stand-in vLLM's among them, and locks of them."""

from ansible_collections.fleetops.vllm.plugins.module_utils._base import digests

from tests.support.fleet import FAKE_VLLM
from tests.support.pack_files import sha
from tests.support.patch_node import write_wheel


class Wheelhouse:
    def __init__(self, folder):
        self.folder = folder

    def wheel(self, name, version, files=None, tag="py3-none-any"):
        files = files or {f"{name}/__init__.py": f"VERSION = {version!r}\n"}
        about = {f"{name}-{version}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"}
        return write_wheel(self.folder / "wheels", name, version, {**files, **about}, tag)

    def vllm(self, version):
        sources = FAKE_VLLM.glob("vllm/**/*.py")
        return self.wheel("vllm", version, {str(path.relative_to(FAKE_VLLM)): path.read_bytes() for path in sources})

    def lock(self, *entries):
        """Each entry is a wheel or a line. Returns a value for vllm_runtime."""
        lines = [entry if isinstance(entry, str) else line(entry) for entry in entries]
        path = self.folder / f"lock-{sha(repr(lines))[:8]}.txt"
        path.write_text("\n".join(["--no-index", "--find-links wheels", *lines]))
        return {"lock": str(path)}


def line(wheel, marker=""):
    name, version, *__ = wheel.name.split("-")
    return f"{name}=={version}{marker and ' ; '}{marker} \\\n    --hash=sha256:{digests.of_file(wheel)}"
