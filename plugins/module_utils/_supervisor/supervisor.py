"""What every way of running a server offers. Other code asks what a supervisor can do, and never which one it is."""

from __future__ import annotations

import os
import sys
from abc import ABC, abstractmethod
from typing import ClassVar, Iterator, Mapping, Sequence

from .._base import children, processes
from .._base.children import Account, Finished
from .._base.processes import Process
from .._records.release import Server
from .._store.store import Store
from . import containers


class Supervisor(ABC):
    # False for an image, whose model, secrets and further variables come only when a platform runs it.
    serves_here: ClassVar[bool] = True
    # False for a server that we did not describe. Nothing shows which files it runs, or which processes are its own.
    runs_launcher: ClassVar[bool] = True
    has_unit: ClassVar[bool] = False  # whose name no other server on the machine may have
    default_user: ClassVar[str | None] = None

    def __init__(self, store: Store, server: Server) -> None:
        self.store = store
        self.server = server

    @property
    def python(self) -> str:
        """The launcher's. An image's own is not on the node."""
        return os.path.realpath(sys.executable) if self.server.image else self.server.argv[0]

    def check(self) -> None:  # noqa: B027
        """Refuse, before anything is stopped, if this supervisor cannot be used here."""

    def run_like_the_server(
        self, argv: Sequence[str], timeout: float, env: Mapping[str, str], folder: str, account: Account | None
    ) -> Finished:
        """Run an interpreter in `folder`, confined as the server will be."""
        return children.run(argv, timeout, env, folder, account)

    def is_installed(self) -> bool:
        return True

    def install(self, needed_paths: Sequence[str]) -> bool:
        """Make the server start at boot, once these paths are there. Disturbs no server. True for a change."""
        return False

    def uninstall(self) -> None:  # noqa: B027
        """Undo `install`."""

    @abstractmethod
    def start(self, key: str | None) -> None:
        """`key` is for a server that does not get its secrets from the launcher."""

    @abstractmethod
    def stop(self) -> None:
        """Returns once no process of the service is left."""

    @abstractmethod
    def main(self) -> Process | None:
        """The server's first process, if it runs."""

    @abstractmethod
    def members(self) -> list[Process]:
        """That process and its workers."""

    @abstractmethod
    def log(self, since: float) -> Iterator[bytes]:
        """The log of the latest start, which was no earlier than `since`, in pieces of any size."""

    @abstractmethod
    def log_tail(self, lines: int, since: float) -> list[str]:
        """Its last lines, at a cost that does not grow with the log. Since 0, earlier starts count too."""

    def restart_hung(self, main: Process) -> None:
        """Called from within the service. Ending the server is enough for a supervisor that restarts it."""
        processes.end(lambda: [main], 0)

    def has_started(self, pid: int) -> bool:
        """Whether that is, or was, the first process of the latest start."""
        main = self.main()
        return bool(main and main.pid == pid)

    def in_container(self) -> list[Process]:
        """Its processes there, which are the engine's children. The container's own first one leads."""
        return containers.inhabitants(containers.server_name(self.store)) if self.server.image else []

    def vllm_process(self, main: Process) -> Process:
        """The one that runs the server's command. With an image, `main` is only the engine's client."""
        return next(iter(self.in_container()[1:]), main)

    def remove_container(self) -> None:
        """Ends it even while its engine is down."""
        if self.server.image:
            containers.Engine.running(self.server.image).remove(containers.server_name(self.store))
            processes.end(self.in_container, 0)

    def drop_logs(self) -> None:  # noqa: B027
        """Free the space that logs take in the state folder."""

    def is_running(self) -> bool:
        return self.main() is not None

    def still_runs(self, main: Process | None) -> bool:
        """Whether the server that `main` found earlier may yet answer."""
        return main is not None and processes.get(main.pid) == main
