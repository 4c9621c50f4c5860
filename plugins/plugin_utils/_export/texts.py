"""The files that lie beside an export's archive: lists, the server as data, and the Dockerfile."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Iterable

import yaml

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._engine.traits import API_KEY
from ...module_utils._operations.export import Export, Runtime
from ...module_utils._store import codec

_SCRIPT = Path(__file__).parents[3] / "files" / "export" / "apply.sh"
_HOME = "/opt/vllm-release"


def all_of(export: Export, image: str) -> dict[str, str]:
    """By file name."""
    paths = [*(file.path for file in export.files), *export.deleted]
    refuse(
        "These names have a line break or a backslash, which the export's lists cannot hold. Rename the files:",
        (repr(path) for path in paths if re.search(r"[\\\r\n]", path)),
    )
    env = [{"name": name, "value": value} for name, value in sorted(export.env.items())]
    about = {name: codec.encode(getattr(export, name)) for name in ("release", "label", "packs", "left_out", "secrets")}
    return {
        "SHA256SUMS": _sums((file.path, file.sha) for file in export.files),
        "originals.sha256": _sums(export.originals.items()),
        "deleted.txt": "".join(f"{path.lstrip('/')}\n" for path in export.deleted),
        "server.yml": yaml.safe_dump({"command": export.command, "env": env}, width=sys.maxsize),
        "release.json": json.dumps(about, indent=2) + "\n",
        "apply.sh": _SCRIPT.read_text(encoding="utf-8"),
        "Dockerfile": _dockerfile(export, image),
        **({"requirements.txt": "\n".join(export.runtime.requirements) + "\n"} if export.runtime else {}),
    }


def _sums(files: Iterable[tuple[str, str]]) -> str:
    return "".join(f"{sha}  {path.lstrip('/')}\n" for path, sha in sorted(files))


def _dockerfile(export: Export, image: str) -> str:
    if not re.fullmatch(r"[\w.:/@-]*", image, re.ASCII):
        raise FleetError(f"vllm_export_image is {image!r}. Give an image's name, such as example.com/vllm:1.0.")
    if not re.fullmatch(r"[\w.:-]*", export.base_user, re.ASCII):
        raise FleetError(f"The image's USER is {export.base_user!r}, which is no account. Correct its Dockerfile.")
    # ENV cannot hold a line break. The command's JSON can.
    plain = {name: value for name, value in export.env.items() if name.isidentifier() and value.isprintable()}
    others = [f"{name}={value}" for name, value in sorted(export.env.items()) if name not in plain]
    command = ["env", "--", *others, *export.command] if others else export.command
    if export.needs_key:
        guard = f': "${{{API_KEY}:?is not set, and the server would be open to the network}}"; exec "$@"'
        command = ["/bin/sh", "-c", guard, "vllm", *command]
    lines = [
        f"# Release {export.release}, exported by fleetops.vllm. BASE is the image that the node was made from.",
        f"ARG BASE={image}" if image else "ARG BASE",
        "FROM ${BASE}",
        "",
        *(["USER 0"] if export.base_user else ()),
        f"COPY . {_HOME}/",
        *(_making(export.runtime) if export.runtime else ()),
        f"RUN sh {_HOME}/apply.sh",
        "",
        *(f'ENV {name}="{_escaped(value)}"' for name, value in sorted(plain.items())),
        "",
        "# Python imports from the working folder first, so that must hold no package.",
        f"WORKDIR {_HOME}/run",
        *([f"USER {export.base_user}"] if export.base_user else ()),
        f"EXPOSE {export.port}",
        "ENTRYPOINT []",
        f"CMD {json.dumps(command)}",
    ]
    return "\n".join(lines) + "\n"


def _making(runtime: Runtime) -> list[str]:
    options = ["--no-deps", "--no-cache-dir", "--only-binary=:all:", "--find-links", _HOME]
    install = [f"{runtime.folder}/bin/python", "-m", "pip", "install", *options, "-r", f"{_HOME}/requirements.txt"]
    return [
        "ARG PIP_INDEX_URL",
        "ARG PIP_EXTRA_INDEX_URL",
        f"RUN {json.dumps([runtime.python, '-m', 'venv', runtime.folder])}",
        f"RUN {json.dumps(install)}",
    ]


def _escaped(value: str) -> str:
    return re.sub(r'([\\"$])', r"\\\1", value)
