"""Whoever reads the pages of an installed collection finds what they name."""

import os
import re

import pytest

pytestmark = pytest.mark.slow
# What runs the tests. The pages cite it as evidence, and docs/installing.md says that only a checkout has it.
OF_A_CHECKOUT = ("tests", "molecule", "benchmarks", "tools", "inventories/lab")
THE_READERS_OWN = ("/vault.yml", "tests/smoke.py", "tests/cases")


def named(page, root, tops):
    """Paths from the top folder, and the targets of links."""
    text = page.read_text()
    for path in re.findall(rf"(?<![\w./-])(?:{'|'.join(tops)})/[\w./*-]*", text):
        folders = [page.parent, *root.glob("roles/*")]
        if not any((folder / path).exists() for folder in folders if folder != root):
            yield re.sub(r"\b[A-Z]{4,}\b(?!\.md)", "*", path.rstrip("./"))  # as in locks/NAME.txt
    for target in re.findall(r"\]\(([^):#\s]+)(?:#[^)]*)?\)", re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.S)):
        yield os.path.relpath(page.parent / target, root)


def test_every_path_that_a_page_names_is_there(home, checkout):
    installed = home / "collections" / "ansible_collections" / "fleetops" / "vllm"
    tops = {*OF_A_CHECKOUT, "locks", "inventories", *(each.name for each in installed.iterdir() if each.is_dir())}
    found = {(page, path) for page in installed.rglob("*.md") for path in named(page, installed, tops)}
    assert {"locks/runtimes", "inventories/demo", "docs/versions.md"} <= {path for __, path in found}

    def is_there(path):
        root = checkout if path.startswith(OF_A_CHECKOUT) else installed
        return path.endswith(THE_READERS_OWN) or any(root.glob(path))

    assert sorted(f"{page.relative_to(installed)}: {path}" for page, path in found if not is_there(path)) == []


def test_every_playbook_that_a_page_runs_is_there(home):
    installed = home / "collections" / "ansible_collections" / "fleetops" / "vllm"
    text = "".join(page.read_text() for page in installed.rglob("*.md"))
    names = set(re.findall(r"ansible-playbook [^\n`]*?fleetops\.vllm\.(\w+)", text))
    assert "deploy" in names
    assert names <= {file.stem for file in installed.glob("playbooks/*.yml")}
