"""For Molecule's tests: running playbooks against the lab, and looking at its nodes."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import openai
import testinfra

from tools.lab import access
from tools.layout import CHECKOUT

NODES = ("node1", "node2", "node3")
STATE = "/var/lib/vllm-fleet"


class Run(NamedTuple):
    status: int
    output: str
    nodes: dict  # the report's entry for each node

    @property
    def results(self):
        return {name: node["result"] for name, node in self.nodes.items()}

    def expect(self, succeeded, **results):
        assert (self.status == 0, self.results) == (succeeded, results), self.output
        return self


def run_playbook(playbook, nodes=NODES, inventories=(), checkout=CHECKOUT, timeout=1800, **variables):
    """Runs it as a user of the checkout would, and not with Molecule's settings."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ANSIBLE_", "MOLECULE_"))}
    env.update(ANSIBLE_SHOW_CUSTOM_STATS="true", ANSIBLE_CALLBACK_RESULT_FORMAT="json", ANSIBLE_NOCOLOR="1")
    command = [Path(sys.executable).with_name("ansible-playbook"), CHECKOUT / playbook, "--limit", ",".join(nodes)]
    command += [f"--inventory={path}" for path in (CHECKOUT / "inventories" / "lab", *inventories)]
    command += ["--extra-vars", json.dumps(variables, default=str)]
    done = subprocess.run(
        command,
        cwd=checkout,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        check=False,
    )
    stats = re.search(r"RUN: (\{.*\})", done.stdout)
    return Run(done.returncode, done.stdout, json.loads(stats[1])["vllm"]["nodes"] if stats else {})


def control(*words):
    """A command of the lab's, such as `reboot node1`."""
    subprocess.run([sys.executable, "-m", "tools.lab", *words], cwd=CHECKOUT, check=True)


def wait_for(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.25)
    return value


class Node:
    def __init__(self, name):
        self.name = name
        self.host = testinfra.get_host(f"ssh://{name}", ssh_config=str(access.SSH_CONFIG), controlpersist=0)

    def url(self, port=8000):
        return f"http://{access.addresses()[self.name]}:{port}"

    def client(self, port=8000, key=None):
        return openai.OpenAI(
            base_url=f"{self.url(port)}/v1",
            api_key=key or access.API_KEY.read_text(),
            max_retries=0,
            timeout=180,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # no proxy
        )

    def status(self, path, body=None):
        """Of a request without the key."""
        with openai.DefaultHttpxClient(trust_env=False) as http:
            return http.request("GET" if body is None else "POST", self.url() + path, json=body).status_code

    def unit(self, name):
        """A property of the server's unit."""
        return self.host.check_output("systemctl show --value --property %s vllm.service", name)

    def pid(self):
        return int(self.unit("MainPID"))

    def release(self):
        """The release that the running server was started as."""
        variables = self.host.check_output("cat /proc/%s/environ", str(self.pid())).split("\0")
        return dict(entry.split("=", 1) for entry in variables if entry)["FLEETOPS_VLLM_RELEASE"]

    def checksums(self, folder):
        """Of every file but bytecode."""
        listing = self.host.check_output("cd %s && find . -type f ! -name '*.pyc' -exec sha256sum {} +", folder)
        return {line[68:]: line[:64] for line in listing.splitlines()}
