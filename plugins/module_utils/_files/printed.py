"""Whether a script that exited with 0 has said that something went wrong."""

from __future__ import annotations

import json
import re
import tempfile

from .._base.errors import FleetError

_SHOWN = 20
_LINES, _WIDTH = 300, 500  # of output in a message
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# A word, and no part of a path or a flag: not errors.py, -Werror or "0 errors".
_TROUBLE = re.compile(
    r"(?<![\w/-])(?<!\w\.)(?<!\b0 )(?<!\bno )"
    r"(?i:warn(?:ings?)?|errors?|fatal|fail(?:s|ed|ures?)?|cannot|can't|could not|unable to|not found|mismatch)"
    r"(?![\w/-]|\.\w)"
    r"|\w(?:Error|Warning|Exception):|Traceback \(most|No such file or directory|Permission denied"
    r"|Read-only file system|No space left|Segmentation fault|\bKilled\b|\bAborted\b|unbound variable"
)


def suspects(output: str, fail_on: list[str] | None) -> list[str]:
    """The distinct lines that fail the step, unless they are accepted."""
    lines = dict.fromkeys(line.strip() for line in _COLOUR.sub("", output).splitlines())
    if fail_on is None:
        return list(filter(_TROUBLE.search, lines))
    return [line for line in lines if any(text in line for text in fail_on)]


def unaccepted(lines: list[str], accept: list[str]) -> list[str]:
    return [line for line in lines if not any(text in line for text in accept)]


def beyond(lines: list[str], usual: list[str]) -> list[str]:
    """Those that are not among the usual ones, whatever their times and process ids are."""
    known = {re.sub(r"\d+", "", line) for line in usual}
    return [line for line in lines if re.sub(r"\d+", "", line) not in known]


def whole(output: str) -> str:
    """For the end of a sentence. What is too long for a message is also left in a file."""
    lines = _COLOUR.sub("", output).strip().splitlines()
    shown = "".join(f"\n{line[:_WIDTH]}" for line in lines[-_LINES:])
    if len(lines) <= _LINES and all(len(line) <= _WIDTH for line in lines):
        return f":{shown}" if lines else ", and printed nothing."
    with tempfile.NamedTemporaryFile("wb", prefix="fleetops-vllm-script-", suffix=".log", delete=False) as log:
        log.write(output.encode())
    return f". Its whole output is in {log.name} on the node, and ends:{shown}"


def refuse_trouble(lines: list[str], accept: list[str], output: str, hint: str) -> None:
    found = unaccepted(lines, accept)
    if found:
        listed = "".join(f"\n  - {json.dumps(line[:300], ensure_ascii=False)}" for line in found[:_SHOWN])
        more = f"\n  # and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
        raise FleetError(
            f"the script went on after trouble, first {found[0][:200]!r}. It exited with 0{whole(output)}{hint}\n"
            "Fix the cause. If a line is harmless, list it, or a part of it, in the step or in the pack's entry in "
            f"vllm_packs:\naccept:{listed}{more}"
        )
