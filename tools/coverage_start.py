"""Has a Python measure its coverage from the moment at which it imports Ansible or a collection.

Every other process is left alone: a pack's script must write no file of ours, and most would only be slowed down.
"""

from __future__ import annotations

import os
import sys


class Trigger:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in ("ansible", "ansible_collections"):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            coverage = __import__("coverage")
            coverage.Coverage(config_file=os.environ["COVERAGE_RCFILE"], auto_data=True).start()


sys.meta_path.insert(0, Trigger())
