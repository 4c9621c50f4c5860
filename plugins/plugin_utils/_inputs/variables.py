"""The one reader of a host's variables. Each is templated only when it is asked for: others may be undefined."""

from __future__ import annotations

import dataclasses
import datetime
import re
from functools import cached_property
from typing import Any, Mapping, TypeVar

from ansible import template
from ansible.errors import AnsibleError

from ...module_utils._base.errors import FleetError, refuse
from ...module_utils._slot import secrets
from . import command, declared

T = TypeVar("T")

_trusted = getattr(template, "trust_as_template", str)  # ansible-core 2.19 and later


class Unreadable(FleetError):
    """A variable's template fails, or its vault is closed."""


class Variables:
    """Values have their declared type, limits and default. What vllm_command says is in the variables it stands for."""

    def __init__(self, task_vars: Mapping[str, Any], templar: Any = None) -> None:
        """Without `templar`, the values are taken as they are."""
        self.task_vars, self._templar = task_vars, templar
        self.host: str = task_vars.get("inventory_hostname", "")
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name == "vllm_env":  # a node logs a module's options, and stores a release's
            return {key: value for key, value in self._with_command(name).items() if key not in self._secrets_in_env}
        if name == "vllm_secret_env":
            return {**self._secrets_in_env, **{key: it for key, it in self._given(name).items() if it is not None}}
        return self._with_command(name)

    def record(self, kind: type[T], prefix: str = "", **given: Any) -> T:
        """Each field that is not `given` is the variable vllm_<prefix><field>, if there is one."""
        names = {each.name: f"vllm_{prefix}{each.name}" for each in dataclasses.fields(kind)}  # type: ignore[arg-type]
        wanted = {field: name for field, name in names.items() if field not in given and name in declared.variables()}
        return kind(**{field: self[name] for field, name in wanted.items()}, **given)

    def of(self, host: str) -> Variables:
        """What the inventory says of a host. Of one that it lacks, the defaults."""
        hostvars = self.task_vars.get("hostvars", {})
        return _InInventory(host, hostvars[host] if host in hostvars else {})  # noqa: SIM401  # `get` gives a marker

    def foreign(self, name: str) -> Any:
        """One that we do not declare, such as ansible_host. None if it is unset."""
        return next(iter(self._found(name)), None)

    def sealed(self) -> dict[str, str]:
        """The key and the secret environment, as a module's option `secrets`."""
        return secrets.seal({"api_key": self["vllm_api_key"], "env": self["vllm_secret_env"]})

    def download_env(self) -> dict[str, Any]:
        """For a node that downloads wheels itself. Only pip may need a login, for its proxy or its index."""
        logins = {key: it for key, it in self._secrets_in_env.items() if re.search("^pip_|_proxy$", key.lower())}
        return {**self["vllm_env"], **logins}

    def check(self) -> None:
        """Refuses every wrong name and value at once."""
        problems = declared.near_misses(self.task_vars)
        for variable in declared.variables().values():
            try:
                if not variable.secret and variable.type != "raw":
                    self._given(variable.name)
            except Unreadable:  # this playbook may not need it
                continue
            except FleetError as error:
                problems.append(str(error))
        if len(problems) == 1:
            raise FleetError(problems[0])
        refuse("Some variables cannot be used, and nothing was changed:", problems)

    @cached_property
    def _secrets_in_env(self) -> dict[str, str]:
        return secrets.among(self._with_command("vllm_env"))

    @cached_property
    def _command(self) -> command.Command | None:
        given = self._given("vllm_command")
        return None if given is None else command.parse(given)

    def _with_command(self, name: str) -> Any:
        value, variable = self._given(name), declared.variables()[name]
        value = command.environment(value, name) if name == "vllm_env" else value
        if name not in command.VARIABLES or self._command is None:
            return value
        is_chosen = value != variable.default or name in self.of(self.host).task_vars  # which has no role's defaults
        return variable.typed(self._command.added_to(name, value, is_chosen))

    def _given(self, name: str) -> Any:
        if name not in self._values:
            variable = declared.variables()[name]
            self._values[name] = variable.typed(next(iter(self._found(name)), variable.default))
        return self._values[name]

    def _found(self, name: str) -> list[Any]:
        """A list of its value, which is empty if it is unset or `omit`."""
        try:
            return list(_plain(self._templated(name), self.task_vars.get("omit"))) if name in self.task_vars else []
        except AnsibleError as error:
            raise Unreadable(f"{name} cannot be read: {str(error).rstrip('.')}. Correct that.") from error

    def _templated(self, name: str) -> list[Any]:
        value = self.task_vars[name]
        is_plain = value is None or isinstance(value, (int, float)) or (isinstance(value, str) and "{" not in value)
        if is_plain or self._templar is None or (isinstance(value, (list, dict)) and not value):
            return [value]
        return list(self._templar.template([_trusted(f"{{{{ {name} }}}}")]))


class _InInventory(Variables):
    def __init__(self, host: str, hostvars: Mapping[str, Any]) -> None:
        super().__init__(hostvars)
        self.host = host

    def of(self, host: str) -> Variables:
        return self

    def _given(self, name: str) -> Any:
        try:
            return super()._given(name)
        except FleetError as error:
            raise type(error)(str(error).replace(name, f"{name} of {self.host}", 1)) from error

    def _templated(self, name: str) -> list[Any]:
        value = self.task_vars[name]
        if isinstance(value, str) and re.search(r"\{\{.*\}\}", value):  # which older Ansibles leave as it is
            raise Unreadable(f"{name} uses a variable that the inventory does not define. Define it there.")
        return [value]


def _plain(value: Any, omit: str | None) -> Any:
    """As it would reach a module. Before ansible-core 2.19, `omit` is a text that stands in the result."""
    if isinstance(value, Mapping):
        return {key: _plain(item, omit) for key, item in value.items() if not (omit and item == omit)}
    if isinstance(value, (list, tuple)):
        return [_plain(item, omit) for item in value if not (omit and item == omit)]
    if isinstance(value, datetime.date):
        return value.isoformat()
    return value if value is None or isinstance(value, (str, int, float)) else str(value)
