"""Waits for the committed release's server, and puts the checks' requests to it. The controller judges the answers."""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress
from typing import Any, Iterator, Mapping, NoReturn

from .._base.errors import FleetError, tail
from .._service import launcher, ports, processes, secrets
from .._service.managers import manager_of
from .._service.records import Release, service_of
from .._store import releases
from .._store.store import Store
from . import evidence, speed
from .client import Client, NoAnswer

SIGN_OF_LIFE = 15
LOG_LINES = 40
LIMITS = ("ready_timeout", "min_tokens_per_second", "max_slowdown")  # for the controller, as the module has read them


class Examination:
    def __init__(self, store: Store, options: Mapping[str, Any], secret_env: Mapping[str, str]) -> None:
        self.store, self.options = store, options
        self.state = store.load()
        self.service = service_of(self.state)
        server = self.service["installed"]
        if not self.service["release"] or server is None or server["manager"] == "baked":
            raise FleetError(f"{store.folder} has no server to verify. Deploy first, or correct vllm_state_dir.")
        if options["release"] not in (None, self.service["release"]):
            raise FleetError(f"Release {self.service['release']} is committed here, and not {options['release']}.")
        self.release: Release = releases.load(store, self.service["release"])
        self.server, self.manager = server, manager_of(store, server)
        self.is_ours = server["manager"] != "legacy"
        self.secrets = [secret_env, secrets.load(store), secrets.last_verified(store)]
        self.client = Client(server, next(filter(None, (env.get(secrets.API_KEY) for env in self.secrets[:2])), None))
        self.main = self.manager.main()
        self.since = self.service["started_at"]

    def wait(self) -> dict[str, Any]:
        """Returns when the server is ready or it is time for a sign of life, and fails at once if it dies."""
        ready = processes.wait_until(self._is_ready, min(self.options["ready_timeout"], SIGN_OF_LIFE), interval=0.1)
        return {
            "limits": {name: self.options[name] for name in LIMITS},
            "ready": ready,
            "release": self.release["id"],
            "pid": self.main.pid if self.main else None,
            "log": "" if ready else self._log_tail(),
            "checks": self.release["checks"],
            "pack_checks": self.release["pack_checks"],
            "server": {
                "args": self.server["args"],
                "env": self.release["env"],
                "platform": self.release["platform"],
                "has_key": bool(self.secrets[1].get(secrets.API_KEY)),
                "is_legacy": not self.is_ours,
            },
        }

    def ask(self) -> dict[str, Any]:
        if not self._is_ready():
            self._fail("The server no longer answers /health.")
        self.client.model = self._model()
        answers, problems, measured, doing = [], [], None, ""
        try:
            for check in self.options["checks"]:
                doing = f"Check {check['name']}"
                answers.append(self._answer(check))
            doing = "Measuring the speed"
            measured = speed.measure(self.client, self.options["request_timeout"]) if self.is_ours else None
        except FleetError as error:  # what follows would only wait for the same dead engine
            problems.append(f"{doing}: {error}.")
        problems += self._afterwards()
        return {
            "answers": self._blanked(answers),
            "problems": self._blanked(problems),
            "speed": measured,
            "last_good_speed": self.service["speeds"].get(self.service["last_good"] or ""),
            "log": self._log_tail(),
        }

    def _is_alive(self) -> bool:
        return self.options["pid"] in (None, self.main and self.main.pid) and self.manager.still_runs(self.main)

    def _is_ready(self) -> bool:
        if not self._is_alive():
            self._fail("The server is not running: its process has ended.")
        if not ports.listeners(self.server["host"], self.server["port"]):
            return False
        if self.is_ours:
            ports.refuse_strays(self.server["host"], self.server["port"], self.manager.members())
        with suppress(NoAnswer):
            return bool(self.client.send({"path": "/health"}, 5)["status"] == 200)
        return False

    def _model(self) -> str:
        answer = self.client.send({"path": "/v1/models"}, self.options["request_timeout"])
        if answer["status"] in (401, 403):
            raise FleetError(
                f"Authentication failed: the server refuses the key ({answer['status']}). Check vllm_api_key."
            )
        try:
            return str(answer["body"]["data"][0]["id"])
        except (TypeError, LookupError):
            self._fail(
                f"/v1/models names no model. It answered {answer['status']}: {self._blanked(str(answer['body']))[:300]}"
            )

    def _answer(self, check: Mapping[str, Any]) -> dict[str, Any]:
        timeout = self.options["request_timeout"]
        if "inspect" in check:
            return {"processes": evidence.witnessed(self.store, self.manager.members())}
        if "request" in check:
            return self.client.send(check["request"], timeout)
        return {name: self.client.send(request, timeout) for name, request in check["requests"]}

    def _afterwards(self) -> list[str]:
        try:
            alive = self.client.send({"path": "/health"}, 10)["status"] == 200 and self._is_alive()
        except NoAnswer:
            alive = False
        problems = [] if alive else ["The process that was started no longer answers /health after these requests."]
        if not self.is_ours:
            return problems
        if alive and self.main:
            seen = evidence.witnessed(self.store, self.manager.members())
            problems += [
                *evidence.identity_problems(self.release, self.main, seen),
                *evidence.address_problems(self.server),
            ]
            # The manager may have restarted it since the deploy, and an earlier process's log is not its own.
            self.since = max(self.since, os.path.getmtime(self.store.path("run", launcher.STARTED)))
        try:
            launcher.check_files(self.state, self.release)
        except FleetError as error:
            problems.append(str(error))
        return [*problems, *evidence.log_problems(self._log(), self.release["forbid_log"])]

    def _blanked(self, value: Any) -> Any:
        """The server may log or echo a secret."""
        return secrets.redact(value, *self.secrets)

    def _log(self) -> Iterator[str]:
        return map(self._blanked, self.manager.log(self.since))

    def _log_tail(self) -> str:
        return tail("\n".join(deque(self._log(), LOG_LINES)), LOG_LINES)

    def _fail(self, message: str) -> NoReturn:
        raise FleetError(f"{message}\nThe end of its log:\n{self._log_tail()}")
