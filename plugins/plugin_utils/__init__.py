"""The controller's side. Importing it makes a run take up the compiling and packing that the run before has done."""

from __future__ import annotations

from ._actions import kept

kept.between_runs()
