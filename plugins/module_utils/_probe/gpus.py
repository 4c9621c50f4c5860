"""The node's GPUs, as each vendor's management tool reports them."""

from __future__ import annotations

import csv
import glob
import grp
import json
import os
import re
from contextlib import suppress
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypedDict

from .._base import children
from .._base.errors import FleetError, tail

DEADLINE = 20.0
SELECTORS = CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_FIELDS = ("index", "name", "memory.total", "memory.used", "utilization.gpu", "temperature.gpu")
_ALL_FIELDS = (*_FIELDS, "uuid", "driver_version", "compute_cap")
_AMD_DEVICES = ("/dev/kfd", "/dev/dri/renderD*")
_LOST_ANY = "Unable to determine the device handle"
_LOST = re.compile(_LOST_ANY + r" for GPU ?(\d{1,3}): ")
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


Row = Mapping[str, str]  # under nvidia-smi's names


class Vendor(NamedTuple):
    platform: str
    tool: str
    questions: tuple[tuple[str, ...], ...]  # arguments; a later one serves a tool that does not know a field
    rows: Callable[[str], list[Row]]
    devices: tuple[str, ...]  # globs
    arch: Callable[[Row], str | None]
    statuses_of_cards: tuple[int, ...] = ()  # exit statuses that concern single cards, and leave the others' rows good


def _query(*fields: str) -> tuple[str, ...]:
    return "--format=csv,noheader", "--query-gpu=" + ",".join(fields)


def _csv_rows(output: str) -> list[Row]:
    """Tools mix warnings in, which are passed over. A card that is lost has a line of its own, in place of a row."""
    rows: dict[str, Row] = {lost[1]: {"index": lost[1], "state": "lost"} for lost in _LOST.finditer(output)}
    for cells in csv.reader(output.splitlines(), skipinitialspace=True):
        if not cells or not cells[0].isdigit():
            continue
        if len(cells) < len(_FIELDS):
            raise ValueError(f"{', '.join(cells)!r}, where {', '.join(_FIELDS)} belong")
        rows[cells[0]] = dict(zip(_ALL_FIELDS, (cell.strip() for cell in cells)))
    if _LOST_ANY in output:  # older drivers name it only by its address
        for index in range(max(map(int, rows), default=0)):
            rows.setdefault(str(index), {"index": str(index), "state": "lost"})
    return sorted(rows.values(), key=lambda row: int(row["index"]))


def _json(output: str) -> Any:
    start = re.search(r"^(\{|\[\s*\{)", output, re.MULTILINE)
    return json.JSONDecoder().raw_decode(output, start.start())[0] if start else {}


def _rocm_smi_rows(output: str) -> list[Row]:
    answer, rows = _json(output), []
    for index, name in enumerate(sorted(filter(re.compile(r"card\d+").fullmatch, answer), key=lambda n: int(n[4:]))):
        card = {key.lower(): str(value) for key, value in answer[name].items()}
        total, used = (_number(card.get(f"vram total {what} (b)", "")) for what in ("memory", "used memory"))
        heat = (card.get(f"temperature (sensor {sensor}) (c)", "") for sensor in ("junction", "edge"))
        row = {
            "index": index,
            "name": card.get("card series"),
            "memory.total": total and total >> 20,
            "memory.used": used and used >> 20,
            "utilization.gpu": card.get("gpu use (%)"),
            "temperature.gpu": next(filter(_number, heat), None),
            "uuid": f"GPU-{card['unique id'][2:]:0>16}" if card.get("unique id", "").startswith("0x") else None,
            "driver_version": answer.get("system", {}).get("Driver version"),
            "gfx": card.get("gfx version"),
        }
        rows.append(_present(row))
    return rows


def _amd_smi_rows(output: str) -> list[Row]:
    answer = _json(output)
    return [
        _present(
            {
                "index": card["gpu"],
                "name": _within(card, "asic", "market_name"),
                "memory.total": _within(card, "vram", "size", "value"),
                "driver_version": _within(card, "driver", "version"),
                "gfx": _within(card, "asic", "target_graphics_version"),
            }
        )
        for card in (answer if isinstance(answer, list) else answer.get("gpu_data", []))
    ]


def _within(value: object, *keys: str) -> object:
    """amd-smi puts `N/A` in place of any part."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _present(row: Mapping[str, object]) -> Row:
    return {name: str(value) for name, value in row.items() if value is not None}


def _iluvatar_arch(row: Row) -> str | None:
    for pattern, arch in ((r"\bBI-V100", "ivcore10"), (r"\b(BI-V150|MR-)", "ivcore11")):
        if re.search(pattern, row.get("name", "")):
            return arch
    return None


def _nvidia_arch(row: Row) -> str | None:
    found = re.fullmatch(r"(\d+)\.(\d)", row.get("compute_cap", ""))
    return f"sm_{found[1]}{found[2]}" if found else None


def _amd_arch(row: Row) -> str | None:
    return row["gfx"] if row.get("gfx", "").startswith("gfx") else None


ILUVATAR = Vendor("corex", "ixsmi", (_query(*_ALL_FIELDS[:-1]),), _csv_rows, ("/dev/iluvatar*",), _iluvatar_arch)
NVIDIA = Vendor(
    "nvidia",
    "nvidia-smi",
    (_query(*_ALL_FIELDS), _query(*_ALL_FIELDS[:-1])),  # drivers before 510 have no compute_cap
    _csv_rows,
    ("/dev/nvidia*",),
    _nvidia_arch,
    statuses_of_cards=(14, 15),  # a damaged infoROM; a card that has fallen off the bus
)
_ROCM_SMI = "--showproductname --showuniqueid --showdriverversion --showuse --showtemp --showmeminfo vram --json"
ROCM = Vendor("amd", "rocm-smi", (tuple(_ROCM_SMI.split()),), _rocm_smi_rows, _AMD_DEVICES, _amd_arch)
AMD = Vendor("amd", "amd-smi", (("static", "--json"),), _amd_smi_rows, _AMD_DEVICES, _amd_arch)
VENDORS = (ILUVATAR, NVIDIA, ROCM, AMD)


def _number(cell: str) -> int | None:
    """The number in `116 MiB`; None for `[N/A]` and the like."""
    found = re.match(r"\d+", cell)
    return int(found[0]) if found else None


def _fault(row: Row) -> str | None:
    if "state" in row:
        return "the driver has lost it"
    for field, cell in row.items():
        if _FAULT.search(cell):
            return f"its {field} reads {cell}"
    if _number(row.get("temperature.gpu", "")) == 0:
        return "its temperature reads 0 C"
    return None


def parse(vendor: Vendor, output: str) -> list[Gpu]:
    try:
        rows = vendor.rows(output)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FleetError(f"{vendor.tool} printed {error}. Its answer was:\n{tail(output, 10)}") from error
    return [
        Gpu(
            index=int(row["index"]),
            name=row.get("name", "unknown"),
            uuid=row.get("uuid"),
            driver=row.get("driver_version"),
            arch=vendor.arch(row),
            memory_total_mib=_number(row.get("memory.total", "")),
            memory_used_mib=_number(row.get("memory.used", "")),
            utilization_percent=_number(row.get("utilization.gpu", "")),
            temperature_c=_number(row.get("temperature.gpu", "")),
            fault=_fault(row),
        )
        for row in rows
    ]


def observe(vendor: Vendor, tool: str, env: Mapping[str, str], deadline: float) -> tuple[list[Gpu], str | None]:
    """The GPUs, and what went wrong in asking. A tool that fails or hangs is a finding, not an error."""
    try:
        for question in vendor.questions:
            finished = children.run([tool, *question], deadline, env)
            if finished.ok or "not a valid field" not in finished.output:
                break
        if finished.status is None:
            return [], f"{tool} gave no answer within {deadline:g} s, as happens when a GPU or its driver hangs."
        found = parse(vendor, finished.output)
    except FleetError as error:
        return [], str(error)
    concerns_cards = finished.status in vendor.statuses_of_cards or _LOST_ANY in finished.output
    if not (finished.ok or (found and concerns_cards)):
        return found, f"{tool} {finished.explain()}"
    return found, None if found else f"{tool} listed no GPU. It {finished.explain()}"


def identified(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Without those that are too sick to say what they are. No server runs on them, so nothing is built for them."""
    return [gpu for gpu in gpus if gpu["arch"] or not gpu["fault"]]


def device_groups(platform: str) -> list[str]:
    """The groups that an account must join to open the GPUs."""
    names = set()
    patterns = {pattern for vendor in VENDORS if vendor.platform == platform for pattern in vendor.devices}
    for device in (path for pattern in patterns for path in glob.glob(pattern)):
        gid = os.stat(device).st_gid
        if gid:
            with suppress(KeyError):  # a container may get devices of a group that it has no name for
                names.add(grp.getgrgid(gid).gr_name)
    return sorted(names)
