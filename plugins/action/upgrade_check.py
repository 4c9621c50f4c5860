# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Any, ContextManager

from ..module_utils._base import digests
from ..module_utils._base.errors import FleetError
from ..module_utils._store import codec
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._base.board import Board
from ..plugin_utils._packs import checksums, loader, refs, templates
from ..plugin_utils._upgrade import candidate, review
from ..plugin_utils._upgrade.review import Review, Verdict


class ActionModule(NodeAction):
    """Never connects to its host, and reads only that host's variables."""

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        variables = self.variables
        packs, __ = refs.choose(variables["vllm_packs"], variables["vllm_payload_ref"], None)
        self.bundle = loader.load(packs, self.find, lambda path: templates.render(self, path))
        sources = candidate.Sources(variables["vllm_upgrade_to"], self.find, review.packages_read(self.bundle.packs))
        found = self._review(sources)
        written = self._write_pins(found) if variables["vllm_write_pins"] else []

        verdicts = {finding.verdict for finding in found.findings}
        needs_work = verdicts & {Verdict.NEW_PINS, Verdict.UPSTREAM}
        result = "to update" if needs_work else "checked"
        summary, data = found.summary(written), codec.encode(found)
        note = {"result": result, "summary": summary, "details": found.lines(), "data": {"upgrade": data}}
        failure = f"The packs conflict with {summary}." if Verdict.CONFLICTS in verdicts else None
        return {"changed": bool(written), "written": written, **data, "note": note, "failure": failure}

    def _review(self, sources: candidate.Sources) -> Review:
        """Once for all hosts that have the same packs."""
        named = [sources.folders, sources.wheels, sources.downloads, sources.image]
        board = Board(f"upgrade-{digests.of_value(named)[:16]}")

        def work() -> Any:
            try:
                with board.turn("candidate"), self._candidate(sources, board.folder) as found:
                    return codec.encode(review.review(self.bundle, found, board.folder))
            except OSError as error:
                raise FleetError(f"The controller cannot unpack or read vllm_upgrade_to: {error}.") from error

        return codec.decode(Review, board.once(digests.of_value([self.bundle.packs, sources.locked]), work, attempts=1))

    def _candidate(self, sources: candidate.Sources, home: Path) -> ContextManager[candidate.Candidate]:
        if sources.image:
            return candidate.in_image(self, sources.image, home)
        return nullcontext(candidate.obtain(sources, home))

    def _write_pins(self, found: Review) -> list[str]:
        files: list[Path | None] = []
        for pack, folder in zip(self.bundle.packs, self.bundle.folders):
            pins = {
                path: [sha] for each in found.findings if each.pack == pack["name"] for path, sha in each.pins.items()
            }
            if folder.resolve().parent != loader.SHIPPED:
                files.append(checksums.add_pins(folder, pins, self._task.check_mode))
        return [str(file) for file in files if file]
