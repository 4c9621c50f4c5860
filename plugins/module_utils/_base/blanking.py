"""Tells secrets from other values, and takes them out of what a run shows."""

from __future__ import annotations

import json
import re
from typing import Any, Iterator, Mapping

SHORTEST = 4
BLANK = "********"

# A URL's user part, which alone may be a token. People also leave a `#` or a `?` in a password unescaped.
LOGIN = re.compile(r"://([^/?#\s]+|[^/@\s:]*:[^/@\s]+)@")
_PASSWORD_NAME = re.compile(r"(?i)(?:^|_)(?:SECRET(?:_ID)?|PASS|PASSPHRASE|CREDENTIAL)$|_PWD$|PASSW(?:OR)?D$")
_TOKEN_NAME = re.compile(r"(?i)(?:^|_)(?:(?:API|ACCESS|AUTH)?(?:TOKEN|KEY)(?:_ID|_\d+)?|PAT|AUTH)$")
_SECRET_VALUE = re.compile(
    r"(?i)\b(?:hf_|gh[pousr]_|github_pat_|glpat-)\w{20}|\bBearer(?: |%20)\S|^[^\s:/@]+:[^\s/@]+@[\w.-]+(?::\d+)?/?$"
    r"|(?:^|[?&;,])(?:[\w-]*(?:token|api.?key|accountkey|password)|authorization|key|sig|signature)=\S"
)
_SWITCH = re.compile(r"(?i)[01]?|true|false|yes|no|on|off|none|auto")
_SETTING = re.compile(r"[\d.]{1,7}|/.*\.\w{1,4}")  # as of MAX_BYTES_PER_TOKEN, or the file of TLS_KEY


def looks_secret(name: str, value: str) -> bool:
    """Of a variable: people also put tokens and logins into vllm_env."""
    is_named_so = _PASSWORD_NAME.search(name) or (_TOKEN_NAME.search(name) and not _SETTING.fullmatch(value))
    return bool((is_named_so and not _SWITCH.fullmatch(value)) or LOGIN.search(value) or _SECRET_VALUE.search(value))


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
        secrets |= {login.rpartition(":")[2] for secret in secrets for login in LOGIN.findall(secret)}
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
