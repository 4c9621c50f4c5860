"""Views that the collection made with hard links, under today's collection."""

from tests.support import released
from tests.support.fleet import ROOT, Fleet, release_pack

WITH_HARD_LINKS = "47e367c"
SERVER = "vllm/entrypoints/openai/api_server.py"


def test_nothing_restarts_and_a_write_to_the_vendors_file_reaches_neither_release(tmp_path):
    fleet = Fleet(tmp_path / "fleet", 1)
    host = fleet.hosts["node1"]
    first, second = (
        {"vllm_install": "beside", "vllm_packs": [release_pack(tmp_path / number / "release", version=number)]}
        for number in "12"
    )
    try:
        fleet.checkout = released.checkout(tmp_path / "old", WITH_HARD_LINKS)
        assert [fleet.run("deploy", **each).status for each in (first, second)] == [0, 0]
        vendors, pid = host.site / SERVER, host.debug()["pid"]
        assert vendors.stat().st_nlink == 3

        fleet.checkout = ROOT
        assert (fleet.run("deploy", **second).results, host.debug()["pid"]) == ({"node1": "unchanged"}, pid)
        vendors.write_text("raise SystemExit('broken by hand')\n")
        assert (host.launcher("stop").returncode, host.launcher("start").returncode) == (0, 0)  # the old launcher
        assert fleet.run("verify", **second).results == {"node1": "verified"}
        assert fleet.run("rollback", **first).results == {"node1": "restored"}
    finally:
        fleet.stop()
