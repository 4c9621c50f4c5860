"""What the patch scripts share. They find a package without importing it, and rewrite its files in place."""

import importlib.util
import shlex
from pathlib import Path


def package_root(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0]).resolve()


def shell_env_line(name, value):
    return f"{name}={shlex.quote(str(value))}"


def mark(target, author, after=None):
    """Leave a line by `author`: below the one that `after` left, or else at the end."""
    package, _, relative = target.partition("/")
    path = package_root(package) / relative
    text, line, anchor = path.read_text(), f"# {author} was here\n", f"# {after} was here\n"
    if after and anchor not in text:
        raise SystemExit(f"{path} has no line by {after}")
    if line not in text:
        path.write_text(text.replace(anchor, anchor + line) if after else text + line)
