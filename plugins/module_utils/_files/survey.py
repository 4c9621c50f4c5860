"""The roots that one run may touch, each observed once."""

from __future__ import annotations

import os
from typing import Callable, Mapping

from .._base import paths
from .._base.errors import FleetError
from .._probe.installs import Root, describe_root
from .._runtime.runtime import Runtime
from .._store.records import Managed, RootRecord, State
from .._store.store import Store
from . import markers, views
from .base import Base, Drift, ModelBase, blank_record, untouched

SERVICE, STANDALONE = "service", "patch"


class Survey:
    def __init__(self, store: Store, state: State, owner: str, adopted: Mapping[str, RootRecord] | None = None) -> None:
        self.store = store
        self.state = state
        self.owner = owner
        self.adopted = dict(adopted or {})  # roots that were patched before we came, and are not in the state yet
        self._bases: dict[str, Base] = {}
        self._fetch: Callable[[str], None] | None = None

    def base(self, path: str, blank: RootRecord) -> Base:
        """The root at `path`. `blank` describes it, in case the store has no record."""
        if path not in self._bases:
            record = self.state["roots"].get(path) or self.adopted.get(path) or untouched(blank)
            self._bases[path] = (ModelBase if record["top"] == paths.MODEL else Base)(path, record, self._fetch)
        return self._bases[path]

    def held(self) -> list[Base]:
        """The roots that this owner manages now. Those that the next release leaves out get their originals back."""
        records = {**self.adopted, **self.state["roots"]}
        return [self.base(path, record) for path, record in sorted(records.items()) if self._holds(path, record)]

    def drift(self) -> list[Drift]:
        return [*(drift for base in self.held() for drift in base.drift()), *self.drift_in_views()]

    def drift_in_views(self) -> list[Drift]:
        return list(views.drift(self.state)) if self.owner == SERVICE else []

    def objection(self, path: str) -> str | None:
        if self.owner != SERVICE and path in self.state["roots"] and self.state["roots"][path]["owner"] == SERVICE:
            return f"{path} belongs to a service that deploy.yml manages. Change it with deploy.yml, or run remove."
        if path in self.adopted and markers.is_lost(path, self.store, self.state):
            return None
        return markers.objection(path, self.store, self.state)

    def _holds(self, path: str, record: RootRecord) -> bool:
        return record["owner"] == self.owner


class InterpreterSurvey(Survey):
    """A survey that can also find roots by name, as an interpreter does."""

    def __init__(
        self, store: Store, state: State, owner: str, installs: Runtime, every_root: bool, model: str | None = None
    ) -> None:
        super().__init__(store, state, owner)
        self.installs, self._fetch = installs, installs.fetch
        self.every_root = every_root
        self.sites = [os.path.realpath(site) for site in installs.interpreter["path"]]
        self.model = model if model and os.path.isabs(model) and os.path.isdir(model) else None
        self._given_model = model
        self._named: dict[str, list[Base]] = {paths.MODEL: []}

    def model_base(self) -> Base:
        if self.model is None:
            given = self._given_model
            found = f"the model {given} is no folder on this node" if given else "this run has no model"
            raise FleetError(f"it has a `model:` target, and {found}. Deploy it with vllm_model set to a folder.")
        path = os.path.realpath(self.model)
        return self._of(paths.MODEL, Root(path, [], os.path.dirname(path), None, None))

    def named(self, top: str) -> list[Base]:
        """The roots to change for a top-level name, the imported one first. Empty if the vendor has none."""
        if top not in self._named:
            found = [self._of(top, root) for root in self.installs.find(top)]
            deleted = [base for base in self.held() if base.top == top and base not in found and self._sees(base)]
            bases = [base for base in found + deleted if self._existed(base)]
            self._named[top] = bases if self.every_root else bases[:1]
        return self._named[top]

    def adopt(self, base: Base, record: RootRecord) -> None:
        if record["files"] or markers.is_lost(base.path, self.store, self.state):
            self.adopted[base.path] = base.record = record
            self._named.pop(base.top, None)

    def over_found(self, roots: Mapping[str, RootRecord]) -> dict[str, RootRecord]:
        """For views: `roots` as changes to the files that are there, which undo what a script has done to those."""
        records = dict(roots)
        for base in self._unmarked():
            record = records.get(base.path) or untouched(base.record)
            files = {path: base.original(path) for path in base.record["files"]}
            files.update(views.changed_files(record))
            managed = {path: Managed(original=base.live(path), current=entry) for path, entry in files.items()}
            differing = {path: file for path, file in managed.items() if file["original"] != file["current"]}
            records[base.path] = {**record, "files": differing}
        return records

    def leave_as_found(self) -> None:
        """After `over_found`: those roots are not taken over."""
        for base in self._unmarked():
            base.record = untouched(self.adopted.pop(base.path))

    def at(self, site: str, top: str) -> Base:
        """The root `top` in a given site folder, whether or not it exists."""
        return self._of(top, describe_root(site, top, self.sites, []))

    def site_for_new(self, top: str, beside: list[str]) -> str:
        """Where a new package goes: beside the first of `beside` that is installed."""
        if self.installs.is_standard(top):
            raise FleetError(f"{top} is part of Python's standard library, which packs do not change.")
        neighbours = (base.record["site"] for name in beside for base in self.named(name))
        # An editable install's folder need not be on sys.path, and a package beside it would not be found.
        return next(
            (site for site in neighbours if site in self.sites), os.path.realpath(self.installs.interpreter["purelib"])
        )

    def _unmarked(self) -> list[Base]:
        """The adopted roots that were never ours."""
        return [self._bases[path] for path in self.adopted if not markers.is_lost(path, self.store, self.state)]

    def _sees(self, base: Base) -> bool:
        """Whether the interpreter would find the root if it were there. An editable one is found by its metadata."""
        return base.record["site"] in self.sites or base.record["metadata_site"] in self.sites

    def _of(self, top: str, root: Root) -> Base:
        return self.base(root.path, blank_record(top, root, self.owner))

    @staticmethod
    def _existed(base: Base) -> bool:
        """False for a root that only exists because an earlier release made it."""
        return (
            bool(base.originals())
            if "" in base.record["folders"] or "" in base.record["files"]
            else os.path.exists(base.path)
        )

    def _holds(self, path: str, record: RootRecord) -> bool:
        """The standalone module holds what its interpreter sees, so one store can serve several environments."""
        if not super()._holds(path, record):
            return False
        if self.owner == SERVICE or record["site"] in self.sites:
            return True
        return any(root.path == path for root in self.installs.find(record["top"]))
