"""Takes secrets out of what a run shows."""

from __future__ import annotations

import json
from typing import Any, Iterator, Mapping

SHORTEST = 4
BLANK = "********"


def spellings(secret: str) -> Iterator[str]:
    """A log is read line by line, and a program may print a secret quoted."""
    for part in (secret, secret.strip(), *map(str.strip, secret.splitlines())):
        yield part
        yield from (json.dumps(part, ensure_ascii=only_ascii)[1:-1] for only_ascii in (True, False))
        for text in (part, part + '"'):  # which quotes `repr` escapes depends on the rest of the text
            end = -1 - (len(text) - len(part))
            yield from (repr(text)[1:end], ascii(text)[1:end], repr(text.encode(errors="replace"))[2:end])


class Blanker:
    def __init__(self, *secret_envs: Mapping[str, str]) -> None:
        secrets = {secret for env in secret_envs for secret in env.values() if len(secret) >= SHORTEST}
        found = {each for secret in secrets for each in spellings(secret) if len(each) >= SHORTEST}
        self._spellings = sorted(found, key=len, reverse=True)

    def __call__(self, value: Any) -> Any:
        """`value` with the secrets blanked in each of its strings."""
        if isinstance(value, dict):
            return {name: self(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, str):
            for spelling in self._spellings:
                value = value.replace(spelling, BLANK)
        return value
