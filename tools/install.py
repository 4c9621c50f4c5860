"""Install the locked environments into .local/, or complete them. Needs only the standard library and no root.

ansible       Ansible and the collection's libraries.
controller    The same, and the development tools.
vendor        What stands for a vendor's image: torch, vLLM 0.6.3 without its compiled ops, and a small model.
vendor-tests  The same, and the tools that test packs.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import ContextManager

from . import prerequisites
from .commands import ToolError, exclusive, long_step, output, run_tool, succeeds
from .layout import CONTROLLER, LOCAL, LOCKS, MODEL, VENDOR_PYTHON, VENDOR_SITE, VENDOR_VENV

VLLM_VERSION = "0.6.3"
MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
STAMP = ".installed"

_DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
name, revision, folder, *files = sys.argv[1:]
snapshot_download(name, revision=revision, local_dir=folder, allow_patterns=files, force_download=True)
"""


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _read_stamp(folder: Path) -> dict[str, str]:
    """What was last installed in `folder` to the end. Empty after an interrupted first run."""
    try:
        return dict(json.loads((folder / STAMP).read_text()))
    except (FileNotFoundError, ValueError):
        return {}


def _entries(folder: Path, lock: Path) -> dict[str, str]:
    return {lock.name: sha256(lock), "folder": str(folder.resolve())}


def has(folder: Path, lock: Path) -> bool:
    return _entries(folder, lock).items() <= _read_stamp(folder).items() and (folder / "bin" / "python").exists()


def stamp(folder: Path, lock: Path) -> None:
    (folder / STAMP).write_text(json.dumps({**_read_stamp(folder), **_entries(folder, lock)}))


def environment(folder: Path, lock: Path, title: str, base: str = sys.executable, *options: str) -> None:
    """Install a lock into the virtual environment `folder`, beside the locks that are there. `options` are pip's."""
    folder = folder.resolve()  # through a link it has not moved, and must not be emptied
    python = folder / "bin" / "python"
    if has(folder, lock):
        return
    moved = _read_stamp(folder).get("folder", str(folder)) != str(folder)  # its scripts name their Python by path
    if moved or not succeeds(python, "-m", "pip", "--version"):
        output(base, "-m", "venv", "--clear", folder)
    long_step(title, f"install-{lock.stem}", [python, "-m", "pip", "install", *options, "--requirement", lock])
    stamp(folder, lock)


def vllm_sources(site: Path, version: str, python: Path, platform: str, *options: str) -> None:
    """vLLM alone, from its wheel for `platform`. Without its binaries it suits any machine."""
    if (site / f"vllm-{version}.dist-info").is_dir():
        return
    partial = site.with_name(f"{site.name}.partial")
    for folder in (partial, site):
        if folder.exists():
            shutil.rmtree(folder)
    pip: list[str | Path] = [python, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
    pip += [*options, f"--platform={platform}", "--target", partial, f"vllm=={version}"]
    long_step(f"Installing vLLM {version} without its compiled ops", f"install-vllm-{version}", pip)
    for binary in list(partial.rglob("*.so")):
        binary.unlink()
    partial.rename(site)


def wrong_files(folder: Path, checksums: Path) -> list[str]:
    """The files that a sha256sum listing names and that are absent from `folder`, or differ."""
    entries = (line.split(maxsplit=1) for line in checksums.read_text().splitlines())
    return [name for digest, name in entries if not (folder / name).is_file() or sha256(folder / name) != digest]


def _model(python: Path) -> None:
    lock = LOCKS / "model.sha256"
    wanted = {"lock": sha256(lock)}
    if _read_stamp(MODEL) == wanted:
        return
    if needed := wrong_files(MODEL, lock):
        download: list[str | Path] = [python, "-c", _DOWNLOAD, MODEL_NAME, MODEL_REVISION, MODEL, *needed]
        environment = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
        long_step(f"Downloading {MODEL_NAME} (270 MB)", "install-model", download, environment)
        if wrong := wrong_files(MODEL, lock):
            raise ToolError(f"After the download, {', '.join(wrong)} in {MODEL} do not match {lock}. Try again.")
    (MODEL / STAMP).write_text(json.dumps(wanted))


def _turn(name: str) -> ContextManager[None]:
    """Different environments are installed side by side."""
    prerequisites.require()
    return exclusive(LOCAL / f"install-{name}.lock", f"another install of the {name}")


def ansible() -> None:
    with _turn("controller"):
        environment(CONTROLLER, LOCKS / "ansible.txt", "Installing Ansible")


def controller() -> None:
    ansible()
    with _turn("controller"):
        environment(CONTROLLER, LOCKS / "controller.txt", "Installing the development tools")


def coverage() -> None:
    controller()
    with _turn("controller"):
        environment(CONTROLLER, LOCKS / "coverage.txt", "Installing coverage.py")
        start = "file = os.environ.get('FLEETOPS_COVERAGE_START'); file and exec(open(file).read(), {})"
        for site in CONTROLLER.glob("lib/python*/site-packages"):
            (site / "fleetops_coverage.pth").write_text(f"import os; {start}\n")


def vendor() -> None:
    with _turn("vendor"):
        environment(VENDOR_VENV, LOCKS / "vendor.txt", "Installing torch and vLLM's dependencies")
        vllm_sources(VENDOR_SITE, VLLM_VERSION, VENDOR_PYTHON, "manylinux1_x86_64")
    model(VENDOR_PYTHON)


def model(python: Path) -> None:
    """`python` has the hub's client."""
    with _turn("model"):
        _model(python)


def vendor_tests() -> None:
    vendor()
    with _turn("vendor"):
        environment(VENDOR_VENV, LOCKS / "vendor-tests.txt", "Installing the tools that test packs")


def copy_vllm(site: Path, source: Path = VENDOR_SITE) -> None:
    """Put a private, unpatched copy of the vLLM in `source` into the folder `site`, without its GPU binaries."""
    for folder in (source / "vllm", *source.glob("vllm-*.dist-info")):
        shutil.copytree(folder, site / folder.name, ignore=shutil.ignore_patterns("*.so"))


def main() -> None:
    parts = {"ansible": ansible, "controller": controller, "vendor": vendor, "vendor-tests": vendor_tests}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="+", choices=parts)
    for part in parser.parse_args().part:
        parts[part]()


if __name__ == "__main__":
    run_tool(main)
