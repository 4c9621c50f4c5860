# SPDX-License-Identifier: Apache-2.0

from __future__ import annotations

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ansible.utils.display import Display

from ..module_utils._operations.export import Export
from ..module_utils._store import codec
from ..plugin_utils._actions.action import NodeAction
from ..plugin_utils._base.board import Board
from ..plugin_utils._export import contents, folder, texts


class ActionModule(NodeAction):
    module = "export"

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        variables = self.variables
        args = {"state_dir": variables["vllm_state_dir"], "release": variables["vllm_export_release"] or None}
        args["secrets"] = variables.sealed()
        answer = self.call(args)
        for note in answer["notes"]:
            Display().warning(f"[{self.host}] {note}")
        export = codec.decode(Export, answer["export"])
        dest = os.path.abspath(os.path.expanduser(variables["vllm_export_dir"] or "exports"))
        path = Path(dest, f"{quote(self.host, safe='')}-{export.release}")
        fetched = Board("exported")
        contents.fetch(export.files, fetched, lambda pieces: self.call({**args, "pieces": pieces})["content"])
        export = contents.with_guard(export, fetched)
        beside = texts.all_of(export, variables["vllm_export_image"] or export.base)
        changed = folder.write(path, export, beside, fetched.folder, self.check_mode)
        result = "unchanged" if not changed else "would change" if self.check_mode else "exported"
        summary = f"release {export.release}, {len(export.files)} files and {len(export.deleted)} deletions: {path}"
        note = {"result": result, "summary": summary, "release": export.release}
        return {"changed": changed, "release": export.release, "path": str(path), "note": note}
