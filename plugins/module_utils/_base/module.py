"""What our Ansible modules share: argument specs, and turning an error into a result."""

from __future__ import annotations

from typing import Any, Callable

from . import state_folder
from .errors import FleetError

STATE_DIR: dict[str, Any] = {"state_dir": {"type": "path", "default": "/var/lib/vllm-fleet"}}
PACKS: dict[str, Any] = {
    **STATE_DIR,
    "packs": {"type": "list", "elements": "raw", "required": True},
    "env": {"type": "dict", "default": {}},
    "roots": {"type": "str", "choices": ["all", "active"], "default": "all"},
    "originals": {"type": "raw"},
    "archive": {"type": "path"},
    "sharing": {"type": "dict"},
}
EDITS: dict[str, Any] = {"overwrite_edits": {"type": "bool", "default": False}}
RETENTION: dict[str, Any] = {"keep_releases": {"type": "int", "default": 5}}
PATIENCE: dict[str, Any] = {
    "ready_timeout": {"type": "float", "default": 1800},
    "request_timeout": {"type": "float", "default": 120},
}
SECRETS: dict[str, Any] = {"secrets": {"type": "dict", "no_log": True}}


def conclude(module: Any, work: Callable[[], dict[str, Any]], has_store: bool = True) -> None:
    """Exit the module with the result of `work`, or with its error and no traceback."""
    try:
        if has_store and module.params.get("state_dir"):
            state_folder.refuse_foreign(module.params["state_dir"])
        result = work()
    except FleetError as error:
        module.fail_json(msg=str(error), **error.details)
    except OSError as error:
        module.fail_json(msg=explain(error))
    else:
        for warning in result.pop("warnings", []):
            module.warn(warning)
        module.exit_json(**result)


def explain(error: OSError) -> str:
    advice = "Run with `become`, or as the owner." if isinstance(error, PermissionError) else "Fix that and run again."
    return f"{error}. {advice}"
