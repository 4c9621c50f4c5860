"""Uses an export as an image's build and start would, on a machine without a Docker engine."""

import json
import os
import re
import subprocess


def apply(folder, root="/"):
    return subprocess.run(["sh", folder / "apply.sh", root], capture_output=True, text=True, check=False)


def make_environment(folder):
    """The Dockerfile's steps before apply.sh, with `folder` for the place that it is copied to."""
    text = (folder / "Dockerfile").read_text().replace("/opt/vllm-release", str(folder))
    env = {**os.environ, "PIP_NO_INDEX": "1", "PIP_CONSTRAINT": os.devnull}
    for step in re.findall(r"^RUN (\[.*)", text, re.MULTILINE):
        subprocess.run(json.loads(step), env=env, check=True)


def container(folder):
    """The command and the environment in the Dockerfile. A shell reads ENV's quotes as Docker does."""
    text = (folder / "Dockerfile").read_text()
    script = "".join(f"export {line}\n" for line in re.findall(r"^ENV (.*)", text, re.MULTILINE)) + "/usr/bin/env -0"
    printed = subprocess.run(["/bin/sh", "-c", script], env={}, capture_output=True, text=True, check=True).stdout
    env = dict(entry.split("=", 1) for entry in printed.split("\0") if entry and not entry.startswith("PWD="))
    return json.loads(re.search(r"^CMD (.*)", text, re.MULTILINE)[1]), env
