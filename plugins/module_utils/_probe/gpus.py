"""The node's GPUs, as each vendor's management tool reports them."""

from __future__ import annotations

import csv
import glob
import grp
import os
import re
from contextlib import suppress
from typing import Callable, Mapping, NamedTuple, TypedDict

from .._base import children
from .._base.errors import FleetError

DEADLINE = 20.0
_FIELDS = ("index", "name", "memory.total", "memory.used", "utilization.gpu", "temperature.gpu")
_FAULT = re.compile(r"ERR!|unknown error|is lost|requires reset", re.IGNORECASE)


class Gpu(TypedDict):
    index: int
    name: str
    uuid: str | None
    driver: str | None
    arch: str | None  # as the vendor's compiler names it
    memory_total_mib: int | None
    memory_used_mib: int | None
    utilization_percent: int | None
    temperature_c: int | None
    fault: str | None


class Vendor(NamedTuple):
    tool: str
    fields: tuple[str, ...]
    devices: str  # a glob
    arch: Callable[[Mapping[str, str]], str | None]


def _iluvatar_arch(row: Mapping[str, str]) -> str | None:
    for pattern, arch in ((r"\bBI-V100", "ivcore10"), (r"\b(BI-V150|MR-)", "ivcore11")):
        if re.search(pattern, row["name"]):
            return arch
    return None


def _nvidia_arch(row: Mapping[str, str]) -> str | None:
    found = re.fullmatch(r"(\d+)\.(\d)", row.get("compute_cap", ""))
    return f"sm_{found[1]}{found[2]}" if found else None


ILUVATAR = Vendor("ixsmi", (*_FIELDS, "uuid", "driver_version"), "/dev/iluvatar*", _iluvatar_arch)
NVIDIA = Vendor("nvidia-smi", (*_FIELDS, "uuid", "driver_version", "compute_cap"), "/dev/nvidia*", _nvidia_arch)


def _number(cell: str) -> int | None:
    """The number in `116 MiB`; None for `[N/A]` and the like."""
    found = re.match(r"\d+", cell)
    return int(found[0]) if found else None


def _fault(row: Mapping[str, str]) -> str | None:
    for field, cell in row.items():
        if _FAULT.search(cell):
            return f"its {field} reads {cell}"
    if _number(row["temperature.gpu"]) == 0:
        return "its temperature reads 0 C"
    return None


def parse(vendor: Vendor, output: str) -> list[Gpu]:
    """The rows of a `--query-gpu` answer. Tools mix warnings into it, which are passed over."""
    found = []
    for cells in csv.reader(output.splitlines(), skipinitialspace=True):
        if not cells or not cells[0].isdigit():
            continue
        if len(cells) < len(_FIELDS):
            raise FleetError(f"{vendor.tool} printed {', '.join(cells)!r}, where {', '.join(vendor.fields)} belong.")
        row = dict(zip(vendor.fields, (cell.strip() for cell in cells)))
        found.append(
            Gpu(
                index=int(row["index"]),
                name=row["name"],
                uuid=row.get("uuid"),
                driver=row.get("driver_version"),
                arch=vendor.arch(row),
                memory_total_mib=_number(row["memory.total"]),
                memory_used_mib=_number(row["memory.used"]),
                utilization_percent=_number(row["utilization.gpu"]),
                temperature_c=_number(row["temperature.gpu"]),
                fault=_fault(row),
            )
        )
    return found


def observe(vendor: Vendor, tool: str, env: Mapping[str, str], deadline: float) -> tuple[list[Gpu], str | None]:
    """The GPUs, and what went wrong in asking. A tool that fails or hangs is a finding, not an error."""
    argv = [tool, "--format=csv,noheader", "--query-gpu=" + ",".join(vendor.fields)]
    try:
        finished = children.run(argv, deadline, env)
        if finished.status is None:
            return [], f"{tool} gave no answer within {deadline:g} s, as happens when a GPU or its driver hangs."
        found = parse(vendor, finished.output)
    except FleetError as error:
        return [], str(error)
    if not finished.ok:
        return found, f"{tool} {finished.explain()}"
    return found, None if found else f"{tool} listed no GPU. It {finished.explain()}"


def device_groups(vendor: Vendor) -> list[str]:
    """The groups that an account must join to open the GPUs."""
    names = set()
    for device in glob.glob(vendor.devices):
        gid = os.stat(device).st_gid
        if gid:
            with suppress(KeyError):  # a container may get devices of a group that it has no name for
                names.add(grp.getgrgid(gid).gr_name)
    return sorted(names)
