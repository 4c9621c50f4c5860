"""What every run that applies packs does first: lock, recover, look, and take what the controller sent."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

from .._base.errors import FleetError
from .._records.needs import Lacking, Need, Needs
from .._runtime import runtime
from .._store import transaction
from .._store.blobs import Blobs
from .._store.store import Store
from . import adoption, scripts
from .sharing import Sharing
from .survey import InterpreterSurvey


class Session(NamedTuple):
    survey: InterpreterSurvey
    blobs: Blobs
    recovered: bool  # an interrupted commit was finished or undone
    adopted_blobs: list[str]
    sharing: Sharing


def settle(store: Store, read_only: bool) -> bool:
    """Finish or undo an interrupted commit, and say whether there was one. The caller holds the lock."""
    if read_only and store.interrupted:
        raise FleetError(
            f"A commit under {store.folder} was interrupted, so the files may be a mix of two releases and nothing "
            "can be predicted. Run a deploy, or the patch module, without --check: that repairs it."
        )
    return transaction.recover(store)


@contextmanager
def open_session(
    options: Mapping[str, Any], owner: str, env: Mapping[str, str], read_only: bool, also: Iterable[str] = ()
) -> Iterator[Session]:
    """`options` has state_dir, python, roots, packs, originals, archive and perhaps model.

    `also` names further sources.
    """
    store = Store(options["state_dir"])
    scripts.wait_for_script(store)
    with store.locked(create=not read_only), store.blobs() as blobs:
        recovered = settle(store, read_only)
        installs = runtime.of(
            options["python"], env, options.get("image"), options.get("node", {}).get("platform", "cpu")
        )
        survey = InterpreterSurvey(
            store, store.load(), owner, installs, every_root=options["roots"] == "all", model=options.get("model")
        )
        if options.get("archive"):
            blobs.receive(options["archive"])
        originals = adoption.adopt(survey, options.get("originals") or {}, options["packs"])
        missing = blobs.missing([*originals, *also, *(sha for pack in options["packs"] for sha in pack["blobs"])])
        if missing:
            message = f"The node lacks {len(missing)} of the packs' files. Run again."
            raise Lacking(Needs(Need.BLOBS, message, names=missing))
        sharing = Sharing(blobs, options.get("sharing"), not read_only, options.get("node", {}).get("kind", ""))
        yield Session(survey, blobs, recovered, originals + adoption.keep_found(survey, blobs), sharing)
