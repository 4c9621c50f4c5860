"""Copies a pristine vLLM and applies packs to it with the collection's own code, kernels included.

python -m tools.patched_tree DEST --python INTERPRETER [--site PRISTINE] PACK...
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from plugins.module_utils._base.errors import FleetError
from plugins.module_utils._files import standalone
from plugins.module_utils._files.kernels import plan as kernel_plan
from plugins.module_utils._files.kernels.build import build
from plugins.module_utils._files.kernels.cache import Cache
from plugins.module_utils._probe import node
from plugins.module_utils._probe.platforms import service_environment
from plugins.module_utils._runtime.runtime import Runtime
from plugins.module_utils._store import parcels
from plugins.plugin_utils._packs import loader

ROOT = Path(__file__).resolve().parents[1]


def _no_templates(path: str) -> str:
    raise FleetError(f"{path} is a template, which needs a host's variables. Use the patch module.")


def patch(dest: Path, python: str, packs: list[str], work: Path) -> None:
    bundle = loader.load(packs, os.path.abspath, _no_templates)
    search = {"PYTHONPATH": os.pathsep.join(filter(None, (str(dest), os.environ.get("PYTHONPATH"))))}
    with (work / "archive").open("wb") as archive:
        parcels.pack(archive, bundle.sources)
    options = {"python": python, "env": search, "roots": "active", "overwrite_edits": False, "keep_releases": 1}
    inputs = {"packs": bundle.packs, "archive": archive.name, "state_dir": str(work / "state")}
    standalone.patch({**options, **inputs}, check_mode=False, with_diff=False)

    facts, cache = node.observe(python, search), Cache(str(ROOT / ".local" / "kernels"))
    env = service_environment(facts["env"], search)
    for planned in kernel_plan.plan([kernel for pack in bundle.packs for kernel in pack["kernels"]], facts, {}):
        for file in build(planned, cache, lambda sha: str(bundle.sources[sha]), Runtime(python, env))["files"]:
            shutil.copy(cache.file(planned["key"], file["sha"]), dest / file["path"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dest", type=Path)
    parser.add_argument("--python", required=True)
    parser.add_argument("--site", type=Path, default=ROOT / ".local" / "vendor" / "site")
    parser.add_argument("packs", nargs="*")
    args = parser.parse_intermixed_args()
    shutil.copytree(args.site, args.dest)
    with tempfile.TemporaryDirectory() as work:
        try:
            patch(args.dest.resolve(), os.path.abspath(args.python), args.packs, Path(work))
        except FleetError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
