"""Where a release's interpreter and packages are: name its roots, and run a program there."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Mapping, Sequence

from .._base import children
from .._base.children import Account, Finished
from .._probe.installs import Installs


class Runtime(Installs):
    """The node's own install, or the environment of a lock. `env` is the server's. Making one starts nothing."""

    def run(
        self,
        argv: Sequence[str],
        timeout: float,
        env: Mapping[str, str],
        folder: str = "/",
        account: Account | None = None,
    ) -> Finished:
        return children.run(argv, timeout, env, folder, account)

    def run_helper(
        self, helper: ModuleType, request: object, env: Mapping[str, str], timeout: float, account: Account | None
    ) -> tuple[Finished, Any]:
        return children.run_helper(helper, request, self.python, env, timeout, account, self.run)
