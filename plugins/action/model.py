# SPDX-License-Identifier: Apache-2.0

# ActionBase's own methods have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

from typing import Any, Mapping

from ansible.errors import AnsibleConnectionFailure, AnsibleError

from ..module_utils._base.errors import FleetError
from ..module_utils._base.module import explain
from ..module_utils._model.orders import Order, Verb
from ..module_utils._store import codec
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._supply import runtimes, settings
from ..plugin_utils._supply.delivery import Delivery


class ActionModule(NodeAction):
    module = "model"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        self._place = {name: args[name] for name in ("state_dir",) if name in args}
        given, step = settings.read(args["settings"]), args["step"]
        delivery = Delivery(given, self, bool(self._task.check_mode))
        steps = (delivery.list, delivery.ask, delivery.pull, delivery.offer, delivery.send, delivery.close)
        try:
            return next(each for each in steps if each.__name__ == step)()
        except AnsibleConnectionFailure as error:
            if step not in ("list", "pull"):
                raise
            self.forget_connection()
            raise FleetError(f"No connection to {given.source.host}, which has the model: {error}") from error
        except AnsibleError as error:  # such as a full disk under Ansible's temporary folder
            raise FleetError(f"{error}\nNothing was stopped. The next run goes on where this one ended.") from error
        except OSError as error:
            raise FleetError(f"On the controller: {explain(error)}") from error

    def order(self, order: Order, password: str | None = None) -> Any:
        return self.call({**self._place, "order": codec.encode(order), "password": password})["answer"]

    def prefers_mistral(self, where: Mapping[str, Any]) -> bool:
        """Of the node's vLLM. That of a lock which check mode cannot install is taken for a current one."""
        python, env = where.get("python"), where.get("env", {})
        if "runtime" in where:
            check_mode = bool(self._task.check_mode)
            made = runtimes.provide(self, runtimes.read(self, where["runtime"]), {**where, **self._place}, check_mode)
            if check_mode and made["changed"]:
                return True
            python = made["python"]
        return bool(self.order(Order(Verb.PREFERS_MISTRAL, python=python, env=env)))

    def download(self, remote: str, local: str) -> None:
        self._connection.fetch_file(remote, local)
