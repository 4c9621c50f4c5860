"""The reader of variables asks Ansible's templating itself, and that differs between the oldest and the newest core."""

import json
import sys
import textwrap

import pytest

from tests.support import clones
from tests.support.pack_files import write_files
from tests.support.user import User
from tools import environments

pytestmark = [pytest.mark.slow, pytest.mark.long]
VARIABLES = """
vllm_api_key: {key}
vllm_secret_env:
  SECRET_ONE: {secret}
vllm_args:
  max_model_len: "{{{{ 2 * 1024 }}}}"
  dtype: "{{{{ dtype | default(omit) }}}}"
  chat_template: !unsafe "{{{{ messages }}}}"
vllm_hang_timeout: "{{{{ patience | default(omit) }}}}"
vllm_label: "{{{{ day }}}}"
vllm_compare_dir: "{{{{ nowhere }}}}"
"""


@pytest.mark.parametrize("core", ["core-oldest", "core-newest"])
def test_vaults_omit_and_undefined_variables(tarball, host, tmp_path, core):
    programs = environments.programs(core)
    clones.install(tarball, tmp_path / "home", programs)
    host.variables["ansible_python_interpreter"] = sys.executable
    user = User(host, tmp_path / "home", programs)
    user.foreign_warnings = ["Using a mapping for `action` is deprecated"]
    write_files(user.folder, {"password": "open", "day.yml": "day: 2026-01-02"})
    vault = ["--vault-password-file", "password"]

    def vaulted(text):
        printed = clones.run("ansible-vault", "encrypt_string", *vault, text, cwd=user.folder, env=user.env)
        return textwrap.indent(printed[printed.index("!vault") :], "  ").strip()

    write_files(user.folder, {"group_vars/all.yml": VARIABLES.format(key=vaulted("k3y-k3y"), secret=vaulted("s3cret"))})

    assert "vllm_label cannot be read: " in user.play("fleetops.vllm.deploy", *vault, status=2)
    output = user.play("fleetops.vllm.deploy", *vault, "-e", "@day.yml", "-vvv")
    assert "node1  deployed" in output and "k3y-k3y" not in output and "s3cret" not in output
    started = json.loads(host.http("/debug", key="k3y-k3y"))
    assert started["argv"][-4:] == ["--chat-template", "{{ messages }}", "--max-model-len", "2048"]
    assert started["env"]["SECRET_ONE"] == "s3cret"

    assert "node1  unchanged" in user.play("fleetops.vllm.deploy", *vault, "-e", "@day.yml")
    assert "vllm_api_key cannot be read: " in user.play("fleetops.vllm.deploy", "-e", "@day.yml", status=2)
    assert " 2026-01-02 " in user.play("fleetops.vllm.status")
    assert "node1  removed" in user.play("fleetops.vllm.remove")
