"""Whether a script that exited with 0 has said that something went wrong."""

from __future__ import annotations

import json
import re

from .._base.errors import FleetError

_SHOWN = 20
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


def refuse_trouble(lines: list[str], accept: list[str], hint: str) -> None:
    found = unaccepted(lines, accept)
    if found:
        listed = "".join(f"\n  - {json.dumps(line[:300], ensure_ascii=False)}" for line in found[:_SHOWN])
        more = f"\n  # and {len(found) - _SHOWN} more" if len(found) > _SHOWN else ""
        raise FleetError(
            "the script went on after printing warnings or errors. Fix their cause. If a line is harmless, list it, or "
            f"a part of it, in the step or in the pack's entry in vllm_packs:\naccept:{listed}{more}{hint}"
        )
