"""The examples in the manual's pages. Tests find them here, so a new page needs no entry anywhere."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.support.clones import ROOT

README = ROOT / "README.md"
PAGES = sorted([README, *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")])


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    found = re.findall(rf"```({'|'.join(languages)})\n(.*?) *```", page.read_text(), flags=re.S)
    return [(language, textwrap.dedent(text)) for language, text in found]


class Example(NamedTuple):
    page: Path
    text: str
    value: dict

    @property
    def file(self):
        """The name that its first line gives it."""
        named = re.match(r"# (\S+\.yml)\n", self.text)
        return named and named[1]

    @property
    def is_inventory(self):
        return all(
            isinstance(group, dict) and {"hosts", "children", "vars"} >= set(group) != set()
            for group in self.value.values()
        )

    @property
    def is_pack(self):
        """Or a part of one."""
        return bool({"format", "steps", "kernels", "checks"} & set(self.value))


def examples(*pages):
    """Each YAML block that is a mapping. One that repeats a key shows alternatives, a line each."""
    for page in pages or PAGES:
        for __, text in blocks(page, "yaml"):
            keys = re.findall(r"^(\w+):", text, flags=re.M)
            for part in text.splitlines() if len(set(keys)) < len(keys) else [text]:
                if isinstance(value := yaml.safe_load(part), dict):
                    yield Example(page, part, value)


def inventories(*pages):
    return [example for example in examples(*pages) if example.is_inventory]


def commands(page):
    """Each as printed. In a transcript, they follow a prompt."""
    found = []
    for language, text in blocks(page, "sh", "console"):
        lines = re.findall(r"(?:.*\\\n)*.+", text)
        found += lines if language == "sh" else [line[2:] for line in lines if line.startswith("$ ")]
    return found


def words(command):
    return shlex.split(command.replace("\\\n", " "), comments=True)


def plays(command):
    return any(word.endswith("ansible-playbook") for word in words(command)[:2])
