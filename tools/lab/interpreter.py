"""The interpreter that the shared torch was installed for. The nodes' service must run the same one."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from ..commands import output
from ..layout import VENDOR_PYTHON

_ASK = """
import json, sys, sysconfig
print(json.dumps(["python%d.%d" % sys.version_info[:2], sys.base_prefix, sysconfig.get_path("purelib")]))
"""


class Interpreter(NamedTuple):
    name: str  # python3.11
    prefix: Path
    packages: Path  # torch and vLLM's other dependencies

    @property
    def from_distribution(self) -> bool:
        """If so, nodes install the same package. Any other (pyenv, uv, conda) is shared with them, read-only."""
        return self.prefix == Path("/usr")


def of_vendor() -> Interpreter:
    name, prefix, packages = json.loads(output(VENDOR_PYTHON, "-I", "-c", _ASK))
    return Interpreter(name, Path(prefix).resolve(), Path(packages))
