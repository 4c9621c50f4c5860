"""What an image costs, under each engine: the stand-in server, in a package of the size of vLLM's, from a registry."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.support import containers
from tests.support.fleet import Fleet, release_pack

from . import fleet_lab as lab

SMALL_FILES, BINARY_MIB = 4000, 400


def _ballast(site: Path) -> Path:
    folder = site / "vllm" / "ballast"
    folder.mkdir(parents=True)
    for number in range(SMALL_FILES):
        (folder / f"{number}.py").write_text(f"# {number}\n" * 1500)
    (folder / "kernels.bin").write_bytes(os.urandom(1 << 20) * BINARY_MIB)
    return site


def _measure(folder: Path, engine: containers.Engine, image: str, ballast: Path, rounds: int) -> None:
    fleets = {name: Fleet(folder / name, 1) for name in ("host", "image")}
    shutil.copytree(ballast, fleets["host"].hosts["node1"].site, dirs_exist_ok=True)
    runtime = {"image": image, "engine": engine.name}
    fleets["image"].hosts["node1"].variables = {"vllm_runtime": runtime, "vllm_python": None, "vllm_env": {}}
    (folder / "ping.yml").write_text("- {hosts: all, gather_facts: false, tasks: [ping: {}]}\n")

    def play(name: str, playbook: str, expected: str, version: int = 0, *words: str) -> lab.Run:
        fleet, pack = fleets[name], folder / "packs" / str(version) / "release"
        packs = [str(pack) if pack.exists() else release_pack(pack, version=str(version))]
        env = {**fleet.options()["env"], **engine.env}
        return lab.expect(lab.timed(fleet.command(playbook, *words, vllm_packs=packs), env), expected, 1)

    try:
        for name in fleets:
            play(name, "deploy", " deployed  release")
        before = len(engine.calls())
        idle = [
            (
                play("image", str(folder / "ping"), "ok=1").seconds,
                play("image", "deploy", " unchanged  release").seconds,
            )
            for _ in range(rounds)
        ]
        calls = play("image", "deploy", " changed=0 ", 0, "-vvv").output.count("Using module file")
        started = sum(call.startswith("run ") for call in engine.calls()[before:])
        changed = [
            [play(name, "deploy", " deployed  release", version).seconds for name in fleets]
            for version in range(1, rounds + 1)
        ]
    finally:
        for fleet in fleets.values():
            fleet.stop()
    (ping, deploy), (on_host, in_image) = (map(median, zip(*runs)) for runs in (idle, changed))
    lab.show("one ping, deploy.yml with nothing to do", f"{ping:.2f} s, {deploy:.2f} s")
    lab.judge("deploy.yml / one ping", deploy / ping, "x", 2)
    lab.judge("calls to the node", calls, "", 1)
    lab.judge("containers started", started, "", 0)
    lab.show("a changed pack: in place on the node, in the image", f"{on_host:.1f} s, {in_image:.1f} s")
    lab.judge("what the image adds", in_image - on_host, " s", 10)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ballast = _ballast(Path(scratch, "ballast"))
        layers = [containers.layer_of(ballast, containers.SITE)]
        for name in containers.ENGINES:
            print(
                f"An image under {name}, over a local connection: {SMALL_FILES} files and {BINARY_MIB} MiB in its vLLM"
            )
            with ExitStack() as stack:
                engine = containers.Engine(name)
                stack.callback(engine.destroy)
                registry = containers.Registry(Path(scratch, f"{name}-registry"))
                stack.callback(registry.stop)
                image, _ = registry.publish(engine, "vllm:bench", layers=layers)
                _measure(Path(scratch, name), engine, image, ballast, int(sys.argv[1]))


if __name__ == "__main__":
    main()
