"""The patch module and the pin playbook: packs' steps alone, with no service."""

from __future__ import annotations

import os
from typing import Any, Mapping

from .._base import digests
from .._base.errors import refuse
from .._probe.platforms import service_environment
from .._runtime import images
from .._store import releases
from .._store.store import Store
from . import markers, report, views
from .changes import Changes
from .plan import Plan
from .session import open_session
from .survey import SERVICE, STANDALONE, InterpreterSurvey


def patch(options: Mapping[str, Any], check_mode: bool, with_diff: bool) -> dict[str, Any]:
    with open_session(options, STANDALONE, _environment(options), check_mode) as session:
        survey, store, state = session.survey, session.survey.store, session.survey.state
        warnings = [] if options["packs"] else _unrestorable(survey)
        plan = Plan(survey, session.blobs, options["packs"], sharing=session.sharing)
        roots = plan.roots()
        changes = Changes(survey, roots, session.blobs)
        changes.refuse_edits(options["overwrite_edits"])
        release_id = digests.of_value(roots)[: releases.ID_LENGTH]
        result = report.summary(changes, with_diff)
        result.update(
            changed=bool(changes.files) or session.recovered, release=release_id, roots=sorted(roots), kept=[]
        )
        result["warnings"] = warnings + (plan.warnings if changes.files else [])
        if check_mode or not (roots or changes.is_needed):
            return result

        kept = plan.kept() + session.adopted_blobs
        changes.store_contents(kept)
        history = [known for known in state["patched"] if known != release_id] + [release_id]
        surplus = history[: -max(options["keep_releases"], 1)]
        if changes.is_needed or state["patched"] != history[len(surplus) :]:
            state["patched"] = history[len(surplus) :]
            result["kept"] = changes.commit()
        record = releases.save(store, {"id": release_id, "owner": STANDALONE, "roots": roots, "blobs": kept})
        remaining = releases.collect(store, state, STANDALONE, keep={*state["patched"], record})
        if not state["service"]:  # which collects them itself
            views.collect(store, (each.roots for each in remaining))
        return result


def pins(options: Mapping[str, Any]) -> dict[str, Any]:
    """The originals that each pack's steps meet on this node, or in an image."""
    if image := images.to_read(Store(options["state_dir"]), options.get("image")):
        options = {**options, "image": image, "roots": "active"}
    with open_session(options, SERVICE, _environment(options), read_only=True) as session:
        trusted = options["trust_modified"]
        plan = Plan(
            session.survey,
            session.blobs,
            options["packs"],
            check_pins=False,
            trust_modified=trusted,
            sharing=session.sharing,
        )
        if not trusted:
            unpinned = {
                path
                for pack in options["packs"]
                for path, shas in plan.pinned[pack["name"]].items()
                if shas.difference(pack["pins"].get(path, []))
            }
            located = (tree.locate(path) for tree in plan.trees for path in sorted(unpinned))
            refuse(
                "These files were changed after they were installed, so they may not be originals. Pin from an "
                "untouched node, supply the originals, or set vllm_trust_modified if the vendor ships them so:",
                (base.absolute(relative) for base, relative in located if base.was_modified(relative)),
            )
        met = {name: {path: sorted(shas) for path, shas in files.items()} for name, files in plan.pinned.items()}
        return {"changed": False, "pins": met}


def _environment(options: Mapping[str, Any]) -> dict[str, str]:
    return {
        **(service_environment() if options.get("image") else os.environ),
        **{str(name): str(value) for name, value in options["env"].items()},
    }


def _unrestorable(survey: InterpreterSurvey) -> list[str]:
    """An empty list promises the vendor's bytes, so patched roots that this store cannot restore are an error.

    A store that has patched before may still undo its own work beside another store's: those are only warnings.
    """
    marked = sorted({root for site in survey.sites for root in markers.marked_roots(site)})
    beside = [root for root in marked if survey.state["patched"] and markers.is_foreign(root, survey.store)]
    refuse(
        "These roots cannot be restored from here, and nothing was changed:",
        filter(None, (survey.objection(root) for root in marked if root not in beside)),
    )
    return [f"Left as it is: {objection}" for objection in map(survey.objection, beside) if objection]
