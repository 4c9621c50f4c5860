"""What a release stored on a node opens whole in every later release.

tests/data/state-format-1 is a node after two deploys, as the first release left it. Never regenerate it.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.pack_files import refusal

FROZEN = Path(__file__).resolve().parents[2] / "data" / "state-format-1"


def thaw(node):
    shutil.rmtree(node.site)
    values = {"NODE": node.folder, "BIN": os.path.dirname(sys.executable), "PORT": node.port}
    for file in FROZEN.rglob("*.txt"):
        text = file.read_text()
        for name, value in {**values, "UID": os.getuid(), "GID": os.getgid()}.items():
            text = text.replace(f"@{name}@", str(value))
        target = node.folder / file.relative_to(FROZEN).with_suffix("")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)
        target.chmod(0o644)


@pytest.mark.slow
def test_format_1_shows_its_status_rolls_back_and_restores_the_vendor(node):
    thaw(node)
    patched = node.site / "vllm/__init__.py"
    status = node.status()
    assert (status["phase"], status["drift"], len(status["history"])) == ("in service", [], 3)
    assert patched.read_text().endswith("RELEASE = '6'\n")

    (node.model / "other.safetensors").write_text("weights")
    assert f"The model {node.model} has changed or is gone" in refusal(node.play, "rollback")
    (node.model / "other.safetensors").unlink()
    node.play("rollback")
    assert patched.read_text().endswith("RELEASE = '1'\n")

    node.play("remove")
    assert "RELEASE" not in patched.read_text()
    assert sorted(path.name for path in patched.parent.iterdir()) == ["__init__.py", "entrypoints"]


@pytest.mark.slow
def test_format_1_still_knows_its_model_at_the_switch_and_once_its_record_is_written_anew(node):
    thaw(node)
    other, changed = node.model / "other.safetensors", f"The model {node.model} has changed or is gone"
    node.once("after", "stage rollback", other.touch)
    assert changed in refusal(node.play, "rollback")
    other.unlink()
    node.play("rollback")
    other.touch()
    assert changed in refusal(node.play, "restart")
