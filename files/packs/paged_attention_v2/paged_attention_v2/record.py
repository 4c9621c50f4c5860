"""Tells verify what this process bound, and how long a context has reached the switch."""

from __future__ import annotations

import json
import logging
import os

_record: dict[str, object] = {}
_news_above = 0


def begin(backend: str, threshold: int) -> None:
    _record.clear()
    _record.update(backend=backend, threshold=threshold)
    _start_afresh()
    os.register_at_fork(after_in_child=_start_afresh)


def note(context: int) -> None:
    """Records the first context past each power of two, so that a growing one seldom costs a write."""
    global _news_above
    if context > _news_above:
        _news_above, _record["reached"] = 1 << (context - 1).bit_length(), context
        try:
            _publish()
        except OSError as error:  # verify then misses the call, which is better than losing the requests in flight
            logging.getLogger(__name__).error("paged_attention_v2 cannot record a context of %d: %s", context, error)


def _start_afresh() -> None:
    global _news_above
    _news_above = 0
    _record.pop("reached", None)
    _publish()


def _publish() -> None:
    folder = os.environ.get("FLEETOPS_VLLM_RUN_DIR")
    if folder:
        path = os.path.join(folder, f"{os.getpid()}.paged_attention_v2.json")
        with open(f"{path}.tmp", "w", encoding="utf-8") as file:
            json.dump(_record, file)
        os.replace(f"{path}.tmp", path)
