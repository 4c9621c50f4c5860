"""A pack with kernels, taken through the product's loader, planner and builder."""

import shutil
import sys

import yaml
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels import build, plan, trials
from ansible_collections.fleetops.vllm.plugins.module_utils._files.kernels.cache import Cache
from ansible_collections.fleetops.vllm.plugins.module_utils._probe import node
from ansible_collections.fleetops.vllm.plugins.module_utils._probe.platforms import service_environment
from ansible_collections.fleetops.vllm.plugins.module_utils._runtime.runtime import Runtime
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import loader

from .nodes import write

ANSWER = 'extern "C" int answer() { return 42; }\n'
LIBRARY = {"name": "example", "sources": ["a.cpp"], "dest": "demo/libexample.so", "load": "library"}


def load_pack(folder, kernels, files):
    for name, text in files.items():
        write(folder / name, text, 0o755 if text.startswith("#!") else 0o644)
    write(folder / "pack.yml", yaml.safe_dump({"format": 1, "name": "example", "kernels": kernels}))
    return loader.load([str(folder)], str, str)


class Bench:
    """One kernel on this machine."""

    def __init__(self, folder, kernel, files, env=None, python=sys.executable, **options):
        self.python = str(python)
        self.site = folder / "site"
        self.bundle = load_pack(folder / "pack", [kernel], files)
        wanted = {"PYTHONPATH": str(self.site), **(env or {})}
        self.facts = node.observe(self.python, wanted)
        self.env = service_environment(self.facts["env"], wanted)
        self.cache = Cache(str(folder / "cache"))
        options.setdefault("toolchain", None if "COREX_HOME" in wanted else "host")
        (self.planned,) = plan.plan(self.bundle.packs[0]["kernels"], self.facts, options)
        self.key = self.planned["key"]

    def build(self):
        runtime = Runtime(self.python, self.env)
        return build.build(self.planned, self.cache, lambda sha: str(self.bundle.sources[sha]), runtime)

    def check(self, self_test=True, timeout=120):
        """Build, put the files where they are imported, and load them."""
        result = self.build()
        write(self.site / "demo/__init__.py")
        for file in result["files"]:
            (self.site / file["path"]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self.cache.file(self.key, file["sha"]), self.site / file["path"])
        trials.try_loading(self.planned, result, Runtime(self.python, self.env), self.env, None, timeout, self_test)
        return result
