"""Small typed records, for unit tests."""

from dataclasses import replace

from ansible_collections.fleetops.vllm.plugins.module_utils._records.release import Release, Server


def server(**changes):
    argv = ["/usr/bin/python3"]
    return replace(Server("process", "n", "u", [], argv, {}, "127.0.0.1", 1, True, False, "org/name", 9, {}), **changes)


def release(release_id="", **changes):
    return replace(
        Release(release_id, "service", {}, [], [], server(), {}, [], [], [], [], [], None, "cpu-1", "cpu"), **changes
    )
