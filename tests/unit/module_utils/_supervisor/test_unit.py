import os
import re
import subprocess
from dataclasses import replace

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._operations.server import needed_paths
from ansible_collections.fleetops.vllm.plugins.module_utils._records.image import Image
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor import systemd, unit

from tests.support.nodes import program
from tests.support.pack_files import refusal
from tests.support.records import release, server

SERVER = server()


def test_spaces_and_specifiers_in_the_state_folder_stay_literal():
    text = unit.render(SERVER, Store("/srv/a b/%h"), "/usr/bin/python3")
    assert 'ExecStart=/usr/bin/python3 -IS "/srv/a b/%%h/launcher" serve\n' in text


@pytest.mark.parametrize("folder", ["/srv/$X", "/srv/a\nUser=root", '/srv/"'])
def test_a_path_that_systemd_would_misread_is_refused(folder):
    assert "systemd cannot run from" in refusal(unit.render, SERVER, Store(folder), "/usr/bin/python3")


@pytest.mark.parametrize(("needs_tmp", "private"), [(False, "yes"), (True, "no")])
def test_tmp_is_private_unless_the_server_needs_the_nodes(needs_tmp, private):
    assert f"PrivateTmp={private}\n" in unit.render(
        replace(SERVER, needs_tmp=needs_tmp), Store("/srv/state"), "/usr/bin/python3"
    )


def test_the_unit_waits_for_where_links_lead_and_no_path_becomes_a_setting(tmp_path):
    (tmp_path / "models").symlink_to("/mnt/n f s/%h")
    lines = unit.drop_in([f"{tmp_path}/models/m", "/srv/a\nUser=root/b"]).splitlines()
    assert {line for line in lines if "MountsFor" in line or "root" in line} == {
        f"RequiresMountsFor={path}" for path in ('"/mnt/n f s/%%h/m"', "/srv", f"{tmp_path}/models/m")
    }


@pytest.mark.skipif(os.path.exists("/dev/nvidia-uvm"), reason="this machine has the devices already")
@pytest.mark.parametrize(
    ("tools", "calls"),
    [
        (["nvidia-modprobe", "modprobe"], []),
        (["nvidia-smi", "nvidia-modprobe", "modprobe"], ["nvidia-smi -L", "nvidia-modprobe -u -c 0"]),
        (["nvidia-smi", "modprobe"], ["nvidia-smi -L", "modprobe nvidia-uvm", "mknod -m 666 /dev/nvidia-uvm c 511 0"]),
    ],
)
def test_the_unit_waits_for_the_fabric_and_makes_nvidias_devices(tmp_path, tools, calls):
    text = unit.drop_in([])
    assert "\nAfter=nvidia-fabricmanager.service" in text.partition("[Service]")[0]
    (script,) = re.findall(r"^ExecStartPre=-\+/bin/sh -c '(.*)'$", text.replace("\\\n", " "), re.MULTILINE)
    (tmp_path / "calls").touch()
    for tool in (*tools, "mknod"):
        program(tmp_path / tool, f'echo {tool} "$@" >> {tmp_path}/calls')
    program(tmp_path / "grep", "echo 511 nvidia-uvm")
    subprocess.run(["/bin/sh", "-c", script.replace("$$", "$")], env={"PATH": str(tmp_path)}, check=True)
    assert (tmp_path / "calls").read_text().splitlines() == calls


def test_a_rehearsal_gets_the_units_sandbox_and_the_users_changes_but_no_command():
    theirs = "[Service]\r\n ProtectHome = no\r\n#PrivateTmp=no\r\nExecStartPre=+x\r\nReadOnlyPaths=/a \\\r\n/b\r\n"
    found = systemd.confines(unit.render(SERVER, Store("/srv/state"), "/usr/bin/python3"), [theirs])
    assert {f"User={SERVER.user}", "PrivateTmp=yes", "NoNewPrivileges=yes", "ProtectSystem=full"} <= set(found)
    assert found[-2:] == ["ProtectHome=no", "ReadOnlyPaths=/a  /b"]
    assert [each for each in found if each.startswith(("Exec", "Restart", "ReadWritePaths"))] == []


@pytest.mark.parametrize(
    ("edit", "is_installed"),
    [
        (lambda text: "\n".join(reversed(text.splitlines())), True),
        (lambda text: text.replace("RestartSec=2", "# another comment"), True),
        (lambda text: text.replace(f"User={SERVER.user}", "User=root"), False),
        (lambda text: text.replace("launcher serve", "mine serve"), False),
    ],
)
def test_only_another_command_or_account_in_the_unit_asks_for_a_restart(monkeypatch, edit, is_installed):
    supervisor = systemd.Systemd(Store("/srv/state"), SERVER)
    monkeypatch.setattr(systemd.systemctl, "text", lambda path: edit(supervisor.text))
    monkeypatch.setattr(systemd.Unit, "show", lambda unit, name: ["enabled"])
    assert supervisor.is_installed() == is_installed


@pytest.mark.parametrize(
    ("image", "own"),
    [
        (None, "/usr/bin/python3"),
        (Image("docker", "id", "ref", ["--volume=/nfs/data:/data", "--volume=v:/v"], ""), "/nfs/data"),
    ],
)
def test_a_boot_waits_for_adapters_caches_and_volumes(image, own):
    flags = {"lora-modules": ["a=/nfs/adapter"], "download-dir": "/nfs/downloads", "root-path": "/v2"}
    needing = release(server=server(model="/nfs/model", args=flags, image=image), env={"HF_HOME": "/nfs/hub"})
    assert set(needed_paths(needing)) == {"/nfs/model", "/nfs/adapter", "/nfs/downloads", "/nfs/hub", own}
