"""A program that copies its input to the log file argv[1], and keeps that under argv[2] bytes. It ends with its input.

It imports nothing of ours. A full file is renamed to NAME.older, in place of the last one.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress


def copy(path: str, limit: int) -> None:
    os.close(1)  # which tells the parent that we read
    size = 0
    for piece in iter(lambda: os.read(0, 1 << 16), b""):
        # A server must never block or die on its log. What a full disk cannot take is lost.
        with suppress(OSError):
            if size + len(piece) > limit:
                size = 0
                os.rename(path, path + ".older")
            with open(path, "ab") as log:
                size += log.write(piece)


if __name__ == "__main__":
    copy(sys.argv[1], int(sys.argv[2]))
