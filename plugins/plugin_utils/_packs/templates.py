"""Renders a pack's template as `ansible.builtin.template` would."""

from __future__ import annotations

import os
from typing import Any

from ansible import template
from ansible.errors import AnsibleError

from ...module_utils._base.errors import FleetError


def render(action: Any, path: str) -> str:
    try:
        with open(path, encoding="utf-8", newline="") as stream:
            source = stream.read()
    except UnicodeDecodeError as error:
        raise FleetError(f"{path} is not UTF-8 ({error}). Save it as UTF-8, or use a copy step.") from error
    newline = "\r\n" if "\r\n" in source else "\n"
    search = [os.path.dirname(path)]
    try:
        if hasattr(template, "trust_as_template"):  # ansible-core 2.19 and later
            templar = action._templar.copy_with_new_env(searchpath=search)
            trusted = template.trust_as_template(source)
            text = templar.template(trusted, escape_backslashes=False, overrides={"newline_sequence": newline})
        else:
            templar = action._templar.copy_with_new_env(searchpath=search)
            text = templar.do_template(
                source, escape_backslashes=False, convert_data=False, overrides={"newline_sequence": newline}
            )
    except AnsibleError as error:
        raise FleetError(f"{path} cannot be rendered: {error}") from error
    if isinstance(text, str):
        return str(text)
    # A template that is one expression comes back as its value, without the line breaks after it.
    return ("" if text is None else str(text)) + source[len(source.rstrip("\r\n")) :]
