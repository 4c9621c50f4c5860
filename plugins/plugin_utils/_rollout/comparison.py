"""What a comparison has measured so far."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, Optional

from ...module_utils._verify.agreement import Agreement


@dataclass
class Variant:
    name: str
    release: str = ""
    differences: List[str] = field(default_factory=list)  # from the release that was found
    rounds: List[Dict[str, float]] = field(default_factory=list)
    agreement: Optional[Agreement] = None
    failure: Optional[str] = None


@dataclass
class Comparison:
    found: str  # the release that the node had
    variants: List[Variant]
