from ansible_collections.fleetops.vllm.plugins.plugin_utils._actions import kept

from tests.support.pack_files import write_files

STAGE = "ansible_collections.fleetops.vllm.plugins.modules.stage-ZIP_DEFLATED"


def test_a_packed_module_is_kept_only_while_its_sources_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "PLUGINS", write_files(tmp_path / "plugins", {"module_utils/a/b.py": "1"}))

    def run(number, packs=None, meanwhile=None):
        """What Ansible finds at the start."""
        folder = tmp_path / f"run{number}"
        modules = kept.PackedModules(tmp_path / "kept", folder)
        found = {file.name: file.read_text() for file in folder.glob("*")}
        write_files(folder, packs or {})
        write_files(kept.PLUGINS, meanwhile or {})
        modules.save()
        return found

    assert run(1, {STAGE: "first", f"{STAGE}.lock": "", "ansible.modules.ping-ZIP_DEFLATED": "another's"}) == {}
    assert run(2, meanwhile={"module_utils/a/b.py": "2"}) == {STAGE: "first"}
    assert run(3, {STAGE: "of neither source"}, meanwhile={"module_utils/a/b.py": "3"}) == {}
    write_files(kept.PLUGINS, {"module_utils/a/b.py": "2"})
    assert run(4) == {}
