from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import loader

from tests.support.pack_files import load, refusal, write_pack


def names(*entries):
    return [pack["name"] for pack in load(*entries).packs]


def test_an_included_pack_comes_first_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "SHIPPED", tmp_path)
    write_pack(tmp_path / "base")
    write_pack(tmp_path / "more", includes=["base"])
    write_pack(tmp_path / "all", includes=["more", "base"])
    assert names("all") == names("base", "all") == names("all", "base") == ["base", "more", "all"]
    assert [pack["name"] for pack in load("all", "base").listed] == ["all", "base"]
    own = write_pack(tmp_path / "own" / "base")
    assert load(own, "all").folders == [own, tmp_path / "more", tmp_path / "all"]
    assert "base is listed twice" in refusal(load, "all", own)


def test_an_included_pack_is_judged_like_a_listed_one(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "SHIPPED", tmp_path)
    write_pack(tmp_path / "base")
    write_pack(tmp_path / "all", includes=["base"])
    write_pack(tmp_path / "rival", conflicts=["base"], requires={"packs": ["absent"]})
    problems = refusal(load, "all", "rival")
    assert "base and rival conflict" in problems
    assert "requires absent, which is not listed" in problems
    assert "includes: no pack called 'bse'" in refusal(load, write_pack(tmp_path / "typo", includes=["bse"]))
