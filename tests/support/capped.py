"""Applies one pack as the controller and a node do, in one process with 1 GiB of memory, and prints the outcome.

python -m tests.support.capped FOLDER PYTHON PACK
"""

import resource
import sys
import types
from pathlib import Path

from ansible.template import Templar
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import loader, templates

from tests.support import patch_node


def _load(pack):
    action = types.SimpleNamespace(_templar=Templar(variables={"a": "x"}))
    return loader.load([pack], str, lambda path: templates.render(action, path))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    folder, python, pack = sys.argv[1:]
    patch_node.load = _load
    try:
        patch_node.Node(Path(folder), python).patch(pack)
        print("applied")
    except FleetError as error:
        print(str(error)[:1000])
