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
from ..plugin_utils._export import contents, folder, texts
from ..plugin_utils._packs.loader import run_folder


class ActionModule(NodeAction):
    module = "export"
    takes_inputs = False

    def act(self, args: dict[str, Any]) -> dict[str, Any]:
        args = {name: value for name, value in args.items() if value not in (None, "")}
        args["secrets"] = self.sealed(args.get("secrets"))
        if "release" in args:  # a label such as 2 arrives as a number
            args["release"] = str(args["release"])
        answer = self.call(args)
        for note in answer["notes"]:
            Display().warning(f"[{self.host}] {note}")
        export = codec.decode(Export, answer["export"])
        dest = os.path.abspath(os.path.expanduser(str(args.get("dest", "exports"))))
        path = Path(dest, f"{quote(self.host, safe='')}-{export.release}")
        fetched = run_folder() / "exported"
        contents.fetch(export.files, fetched, lambda pieces: self.call({**args, "pieces": pieces})["content"])
        export = contents.with_guard(export, fetched)
        beside = texts.all_of(export, str(args.get("image", export.base)))
        changed = folder.write(path, export, beside, fetched, bool(self._task.check_mode))
        result = "unchanged" if not changed else "would change" if self._task.check_mode else "exported"
        summary = f"release {export.release}, {len(export.files)} files and {len(export.deleted)} deletions: {path}"
        note = {"result": result, "summary": summary, "release": export.release}
        return {"changed": changed, "release": export.release, "path": str(path), "note": note}
