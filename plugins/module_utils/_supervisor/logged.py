"""A server that we spawn ourselves, with its output in files of a bounded size."""

from __future__ import annotations

import glob
import inspect
import os
import subprocess
import sys
from contextlib import suppress
from typing import Iterator, Mapping, Sequence

from .._base import digests, durable
from .._base.errors import given
from . import log_writer
from .supervisor import Supervisor

LIMIT = 32 << 20  # of each of the three files
TAIL_BYTES = 4 << 20


class Logged(Supervisor):
    @property
    def log_file(self) -> str:
        return self.store.path("logs", "server.log")

    def log(self, since: float) -> Iterator[bytes]:
        for path in (self.log_file + ".older", self.log_file):
            with suppress(FileNotFoundError), open(path, "rb") as stream:
                yield from digests.chunks(stream)

    def log_tail(self, lines: int, since: float) -> list[str]:
        end = b""
        for suffix in ("", ".older") if since else ("", ".older", ".1"):
            with suppress(FileNotFoundError), open(self.log_file + suffix, "rb") as stream:
                stream.seek(max(0, stream.seek(0, os.SEEK_END) - TAIL_BYTES + len(end)))
                end = stream.read(TAIL_BYTES - len(end)) + end
        if len(end) == TAIL_BYTES:  # half a line may hold half a secret, which nothing would blank
            end = end.partition(b"\n")[2]
        return end.decode(errors="replace").splitlines()[-lines:]

    def drop_logs(self) -> None:
        for path in glob.glob(glob.escape(self.log_file) + "*"):
            durable.remove(path)

    def _spawn(self, argv: Sequence[str], env: Mapping[str, str]) -> int:
        durable.make_folder(os.path.dirname(self.log_file), 0o700)
        durable.remove(self.log_file + ".older")
        with suppress(FileNotFoundError):
            os.rename(self.log_file, self.log_file + ".1")
        writer = subprocess.Popen(
            [sys.executable, "-IS", "-c", inspect.getsource(log_writer), self.log_file, str(LIMIT)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        with given(writer.stdin) as log, given(writer.stdout) as ready:
            ready.read()
            return subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd="/", start_new_session=True
            ).pid
