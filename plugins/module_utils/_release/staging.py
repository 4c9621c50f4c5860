"""Stages a new release."""

from __future__ import annotations

from typing import Any, Mapping

from .._patch import report
from .._service import ports
from .._service.records import service_of
from . import describe, found, history, remaining, staged
from .assembly import Assembly, assemble, kernel_cache


def stage(
    request: Mapping[str, Any], secret_env: Mapping[str, str], check_mode: bool, with_diff: bool
) -> dict[str, Any]:
    with assemble(request, check_mode) as assembly:
        release, changes, survey = assembly.release, assembly.changes, assembly.session.survey
        store, service, server = survey.store, service_of(survey.state), release["server"]
        changes.refuse_edits(request["overwrite_edits"])
        legacy = describe.legacy_server(request, server) if found.is_as_found(service) else None
        describe.refuse_secrets_in(legacy, secret_env)
        if server and server["manager"] != "baked":
            ports.refuse_exposure(server, secret_env)
        remaining.refuse_obstacles(store, service, server, legacy)

        reasons = remaining.restart_reasons(changes, release, secret_env, request["force"])
        if assembly.unbuilt and not reasons:
            reasons = ["kernel cache lost"]
        proven = release["id"] == service["last_good"] and not (assembly.unbuilt or changes.files)
        result = remaining.summary(
            service, release, reasons, ["build"] * bool(assembly.unbuilt) + ["rehearse"] * (not proven)
        )
        result.update(
            report.summary(changes, with_diff), is_new=True, latest=history.latest(service), **_kernels(assembly)
        )
        if not check_mode and result["todo"]:
            earlier = staged.peek(store)
            result["changed"] = earlier is None or earlier["release"] != release["id"]
            assembly.store()
            record = staged.new(changes, release, proven, request["overwrite_edits"])
            record.update({"request": {**request, "archive": None}, "kernels": assembly.kernels, "legacy": legacy})
            staged.save(store, record)
            history.collect(store, survey.state, request["keep_releases"])
        elif not check_mode:
            staged.clear(store)
            assembly.store()  # a pack's commit, or a source, may be new although the result is not
        return result


def _kernels(assembly: Assembly) -> dict[str, Any]:
    cache = kernel_cache(assembly.session.survey.store)
    return {
        "kernels": [
            {"name": planned["name"], "key": planned["key"], "built": planned not in assembly.unbuilt}
            for planned in assembly.kernels
        ],
        "cached": cache.keys(),
        "left_out": assembly.left_out,
    }
