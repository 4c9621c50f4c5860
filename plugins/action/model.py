# SPDX-License-Identifier: Apache-2.0

# ActionBase's own methods have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

from typing import Any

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
        given, step = settings.read(self.variables), args["step"]
        delivery, self._state_dir = Delivery(given, self, self.check_mode), self.variables["vllm_state_dir"]
        if given.source.host and step in ("list", "pull"):  # which are delegated to it
            theirs = self.variables.of(given.source.host)
            self._state_dir = theirs["vllm_state_dir"] if "vllm_state_dir" in theirs.task_vars else self._state_dir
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
        return self.call({"state_dir": self._state_dir, "order": codec.encode(order), "password": password})["answer"]

    def prefers_mistral(self) -> bool:
        """Of the node's vLLM. One that check mode cannot bring is taken for a current one."""
        changed, place = runtimes.of_host(self).provide()
        usual = {"python": self.variables["vllm_python"], "env": self.variables["vllm_env"]}
        order = codec.decode(Order, {"verb": Verb.PREFERS_MISTRAL.value, **usual, **place})
        return (changed and not place) or bool(self.order(order))

    def download(self, remote: str, local: str) -> None:
        self._connection.fetch_file(remote, local)
