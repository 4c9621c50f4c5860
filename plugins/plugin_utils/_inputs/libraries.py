"""The controller's libraries beyond ansible-core's own. Installing a collection does not install them."""

from __future__ import annotations

import shlex
import sys
from importlib.util import find_spec

from ...module_utils._base.errors import FleetError

PURPOSES = {"jmespath": "to judge a server's answers", "huggingface_hub": "to get a model from a hub"}


def require(name: str) -> None:
    if find_spec(name) is None:
        with_pip, with_uv = (
            [sys.executable, "-m", "pip", "install"],
            ["uv", "pip", "install", "--python", sys.executable],
        )
        command = shlex.join([*(with_pip if find_spec("pip") else with_uv), name])
        raise FleetError(
            f"The controller lacks {name}, which it needs {PURPOSES[name]}. Run `{command}`. "
            "Under AWX, add it to the execution environment."
        )
