"""Plays the collection's own playbooks and role files in this process, a hundred times as fast as Ansible.

It knows the few keywords that they use, and none of their steps: the order is the product's. The real action plugin
calls the real modules. tests/integration/serving/test_rollout.py runs the same files under Ansible itself.
"""

import contextlib
import functools
import importlib
import io
import json
import os
import shutil
import tempfile
from collections import ChainMap
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import jinja2.meta
import yaml
from ansible import constants
from ansible.errors import AnsibleConnectionFailure
from ansible.module_utils.testing import patch_module_args
from ansible.parsing.dataloader import DataLoader
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError

ROOT = Path(__file__).resolve().parents[2]
ROLE = ROOT / "roles" / "vllm_server"
PLUGINS = "ansible_collections.fleetops.vllm.plugins"
KEYWORDS = {
    "delegate_to",
    "name",
    "when",
    "register",
    "run_once",
    "loop",
    "loop_control",
    "vars",
    "ignore_unreachable",
}

JINJA = jinja2.Environment(undefined=jinja2.StrictUndefined)
JINJA.filters["combine"] = lambda *mappings: dict(ChainMap(*reversed(mappings)))
JINJA.tests["truthy"] = bool


def run_module(name, args, check_mode=False):
    """`name` may be the full one."""
    args = json.loads(json.dumps({**args, "_ansible_check_mode": check_mode, "_ansible_no_log": True}))
    output = io.StringIO()
    with patch_module_args(args), contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        importlib.import_module(f"{PLUGINS}.modules.{name.rpartition('.')[2]}").main()
    return json.loads(output.getvalue())


def action_plugin(name, folder, execute):
    """One that calls `execute` with a module's name and arguments."""
    action = object.__new__(importlib.import_module(f"{PLUGINS}.action.{name}").ActionModule)
    action.task_vars, action.host, action.find = {}, "node", os.path.abspath
    action._execute_module = lambda module, args, task_vars: execute(module, args)
    action.upload = lambda local, name="upload": str(shutil.copy(local, folder / name))
    action.forget_connection, action._task = lambda: None, SimpleNamespace(_role=None)
    return action


@functools.lru_cache(maxsize=None)
def load(path):
    return yaml.safe_load(Path(path).read_text())


@functools.lru_cache(maxsize=None)
def expression(text):
    return JINJA.compile_expression(text), jinja2.meta.find_undeclared_variables(JINJA.parse(f"{{{{ {text} }}}}"))


def evaluate(text, variables):
    compiled, names = expression(text)
    return compiled({name: template(variables[name], variables) for name in names if name in variables})


def template(value, variables):
    if isinstance(value, dict) and not isinstance(value, Registered):
        return {name: template(item, variables) for name, item in value.items()}
    if isinstance(value, list):
        return [template(item, variables) for item in value]
    if isinstance(value, str) and value.startswith("{{"):
        return evaluate(value[2:-2], variables)
    return value


class Registered(dict):
    """A task's result, which is never a template."""


class Played(NamedTuple):
    data: dict
    lines: list  # of progress
    failed: list
    report: list

    @property
    def results(self):
        return {host: node["result"] for host, node in self.data["nodes"].items()}

    def summary(self, host):
        return self.data["nodes"][host]["summary"]


class Player:
    """`execute(host, module, args, check_mode)` reaches a node, and `hook(host, word)` runs a `hook` task."""

    def __init__(self, inventory, execute, hook, check_mode=False, everyone=None):
        self.execute, self.hook, self.check_mode = execute, hook, check_mode
        hosts, role = list(inventory), load(ROLE / "defaults/main.yml")
        play = dict.fromkeys(("ansible_play_hosts_all", "ansible_play_hosts", "ansible_play_batch"), hosts)
        play["hostvars"], play["omit"] = everyone or inventory, None
        play["groups"] = {"all": list(play["hostvars"])}
        self.variables = {host: ChainMap({"inventory_hostname": host}, play, inventory[host], role) for host in hosts}
        self.lines, self.data = [], None

    def play(self, playbook):
        (play,) = load(ROOT / "playbooks" / f"{playbook}.yml")
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(constants, "DEFAULT_LOCAL_TMP", folder):
            self.folder = Path(folder)
            failed = self.tasks(play["tasks"], list(self.variables))
        return Played(self.data, self.lines, failed, next(iter(self.variables.values()))["vllm_server_report"]["lines"])

    def tasks(self, tasks, hosts):
        """Returns the hosts that have failed."""
        failed = []
        for task in tasks:
            failed += self.task(task, [host for host in hosts if host not in failed])
        return failed

    def task(self, task, hosts):
        if "block" in task:
            failed = self.tasks(task["block"], hosts)
            failed = self.tasks(task["rescue"], failed) if "rescue" in task else failed
            return failed + self.tasks(task.get("always", []), hosts)
        ((module, args),) = ((name.rpartition(".")[2], args) for name, args in task.items() if name not in KEYWORDS)
        skipped = [host for host in hosts if not evaluate(task.get("when", "true"), self.variables[host])]
        for host in skipped:
            self.variables[host][task.get("register", "_")] = Registered(skipped=True)
        hosts = [host for host in hosts if host not in skipped]
        if not hosts or module == "debug":
            return []
        if module in ("import_role", "include_role"):
            role = ROLE.with_name(args["name"].rpartition(".")[2])
            return self.tasks(load(role / "tasks" / f"{args.get('tasks_from', 'main')}.yml"), hosts)
        if module in ("import_tasks", "include_tasks"):
            files = {host: ROLE / "tasks" / template(args, self.variables[host]) for host in hosts}
            return [
                failed
                for _ in template(task.get("loop", [0]), self.variables[hosts[0]])
                for file in dict.fromkeys(files.values())
                for failed in self.tasks(load(file), [host for host in hosts if files[host] == file])
            ]
        failed = []
        for host in hosts[:1] if task.get("run_once") else hosts:
            for item in template(task.get("loop", []), self.variables[host]):  # each is a host to delegate to
                self.variables[host][task["loop_control"]["loop_var"]] = item
                self.module(host, module, args, delegate=item)
            result = Registered(
                {} if "loop" in task else self.module(host, module, template(args, self.variables[host]))
            )
            for each in hosts if task.get("run_once") else [host]:
                self.variables[each][task.get("register", "_")] = result
            if result.get("failed"):
                self.variables[host]["ansible_failed_result"] = result
                failed.append(host)
        return failed

    def module(self, host, module, args, delegate=None):
        if module == "fail":
            return {"failed": True, **args}
        if module == "set_stats":
            self.data = args["data"]["vllm"]
            return {}
        if module == "hook":
            return self.hook(host, args)
        node = delegate or host
        action = action_plugin(module, self.folder, lambda name, args: self.execute(node, name, args, self.check_mode))
        action.host, action.task_vars, action._loader = host, self.variables[host], DataLoader()
        role = SimpleNamespace(get_name=lambda: "fleetops.vllm.vllm_server")
        action._task = SimpleNamespace(check_mode=self.check_mode, _role=role, _uuid="task")
        action._display = SimpleNamespace(verbosity=0)
        action._templar = SimpleNamespace(template=lambda value: template(value, self.variables[host]))
        action._connection = SimpleNamespace(transport="local")
        action.say = lambda text, color=None: self.lines.append(f"[{host}] {text}")
        try:
            return json.loads(json.dumps(action.act(args)))
        except FleetError as error:
            return {**error.details, "failed": True, "msg": str(error)}
        except AnsibleConnectionFailure as error:
            return {"failed": True, "msg": str(error), "node_unreachable": True}
