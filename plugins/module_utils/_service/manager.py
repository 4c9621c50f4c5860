"""What every way of running the server offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Iterator

from .._store.store import Store
from . import processes
from .processes import Process
from .records import Server


class Manager(ABC):
    def __init__(self, store: Store, server: Server) -> None:
        self.store = store
        self.server = server

    def check(self) -> None:  # noqa: B027
        """Refuse, before anything is stopped, if this manager cannot be used here."""

    def is_installed(self) -> bool:
        return True

    def install(self) -> None:  # noqa: B027
        """Make the server start at boot, where that is possible."""

    def uninstall(self) -> None:  # noqa: B027
        """Undo `install`."""

    @abstractmethod
    def start(self) -> None: ...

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
    def log(self, since: float) -> Iterator[str]:
        """The lines of the latest start, which was no earlier than `since`."""

    def is_running(self) -> bool:
        return self.main() is not None

    def still_runs(self, main: Process | None) -> bool:
        """Whether the server that `main` found earlier may yet answer."""
        return main is not None and processes.get(main.pid) == main
