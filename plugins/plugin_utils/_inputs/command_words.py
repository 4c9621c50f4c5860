"""Splits a pasted command line into words, as a shell would. Whatever only a running shell could resolve is refused.

shlex cannot serve: it forgets what was quoted, and so cannot tell `$HOME` from `'$HOME'`. No message quotes the line,
which may hold a key.
"""

from __future__ import annotations

import json
import re
from typing import Iterator

from ...module_utils._base.blanking import looks_secret
from ...module_utils._base.errors import FleetError

LIMIT = 1 << 20
# A backslash before a blank is the end of a continued line too: that is how YAML's `>` folds one.
_BETWEEN = re.compile(r"[ \t]+|\\[ \t]*(?:\n|\Z)|\\[ \t]+|#.*|(?P<break>\n)")
_PIECE = re.compile(
    r"""'(?P<single>[^']*)'
    | "(?P<double>(?:[^"\\]|\\[\s\S])*)"
    | \\[ \t]*(?:\n|\Z)
    | (?!\\[ \t]+--)\\(?P<escaped>.)
    | (?P<bare>[^ \t\n'"\\]+)""",
    re.VERBOSE,
)
_EXPANSION = re.compile(r"\$\{?\w+\}?|\$[({'\"@*#?!$-]|`")
_OPERATOR = re.compile(r"[|&;<>()]+")
_TYPOGRAPHY = re.compile("[\u00a0\u200b\u2013\u2014\u2018\u2019\u201c\u201d\u2212]")


class Word(str):
    """`starts_line` says that a shell would have ended the command before it."""

    starts_line = False


def refusal(problem: str) -> FleetError:
    return FleetError(f"vllm_command {problem}")


def split(command: object) -> list[Word]:
    """A list is taken word for word, as Docker and Kubernetes take it."""
    if len(str(command)) > LIMIT:
        raise refusal(f"has more than {LIMIT} characters. Put long values, such as a chat template, in files.")
    if isinstance(command, list):
        return [Word(_text(item)) for item in command]
    if not isinstance(command, str):
        raise refusal("must be a command line as text, or a list of its words.")
    text = "\n".join(re.split(r"\r\n?", command.lstrip("\ufeff").strip()))
    if not text.startswith("["):
        return list(_words(text))
    try:
        return split(json.loads(text))
    except ValueError as error:
        raise refusal(f"starts like a list, but is no JSON ({error}). Put each word in double quotes.") from error


def _text(item: object) -> str:
    if item is None or isinstance(item, (bool, list)):
        raise refusal(f"has an item that YAML has read as {json.dumps(item, default=str)[:20]}. Put it in quotes.")
    return json.dumps(item, default=str) if isinstance(item, dict) else str(item)


def _words(text: str) -> Iterator[Word]:
    at, starts_line = 0, False
    while at < len(text):
        between = _BETWEEN.match(text, at)
        if between:
            at, starts_line = between.end(), starts_line or bool(between["break"])
            continue
        pieces = []
        while piece := _PIECE.match(text, at):
            pieces.append(piece)
            at = piece.end()
        if text[at : at + 1] in ("'", '"'):
            raise refusal(f"has a {text[at]} on line {text.count(chr(10), 0, at) + 1} that is never closed.")
        word = Word(_join(pieces))
        word.starts_line, starts_line = starts_line, False
        yield word


def _join(pieces: list[re.Match[str]]) -> str:
    start = pieces[0]["bare"] or ""
    if re.match(r"([\w.-]+=)?~", start):
        raise refusal("has a path that starts with ~, and no shell expands it. Write the whole path.")
    if re.match(r"([\w.-]+=)?[{\[]", start) and any(piece["double"] for piece in pieces):
        raise refusal('has JSON outside quotes, from which a shell would drop the ". Put it in single quotes.')
    return "".join(map(_content, pieces))


def _content(piece: re.Match[str]) -> str:
    bare, double = piece["bare"], piece["double"]
    if bare is None and double is None:
        return piece["single"] or piece["escaped"] or ""
    # With the character after it, for bash's $'...'
    exposed = piece.string[piece.start() : piece.end() + 1] if bare else re.sub(r"\\[\s\S]", " ", double)
    if found := _EXPANSION.search(exposed):
        if looks_secret(found[0].strip("${}"), "unknown"):
            raise refusal(f"has {found[0]}, which is a secret. Take it out, and use vllm_api_key or vllm_secret_env.")
        raise refusal(
            f"has {found[0]}, and no shell expands it. Write the value itself, or an Ansible variable. "
            "In single quotes it stays as it is."
        )
    if double is not None:
        return re.sub(r'\\(?:\n|([$`"\\]))', lambda escape: escape[1] or "", double)
    if found := _OPERATOR.search(bare):
        raise refusal(
            f"has {found[0]}, and is never given to a shell. Leave only the server's own command: the collection runs "
            "it in the background and keeps its log. In quotes, the character is part of a value."
        )
    if found := _TYPOGRAPHY.search(bare):
        raise refusal(
            f"has the character U+{ord(found[0]):04X}, which a word processor puts for a dash, a quote or a space. "
            "Type that again. In quotes, it is part of a value."
        )
    return str(bare)
