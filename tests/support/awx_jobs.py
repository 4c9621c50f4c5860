"""Runs the job templates of awx/resources.yml as AWX does: through ansible-runner's transmit, worker and process."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import jinja2
import yaml

from tests.support import clones


def resources(checkout=clones.ROOT):
    return yaml.safe_load((checkout / "awx" / "resources.yml").read_text())


def questions(template):
    return template["related"]["survey_spec"]["spec"] if template["survey_enabled"] else []


def survey(template, **answers):
    """Each question's answer or default. An answer is named without the variables' prefix."""
    values = {}
    for question in questions(template):
        value = answers.pop(question["variable"].removeprefix("vllm_survey_"), question["default"])
        assert isinstance(value, str) and value in question.get("choices", [value])
        values[question["variable"]] = value
    assert not answers, f"{template['name']} does not ask for {answers}"
    return values


class _Dumper(yaml.SafeDumper):
    """AWX forbids Jinja in answers, credentials and artifacts by tagging their strings."""


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("!unsafe", text))


class Job:
    def __init__(self, folder):
        (results,) = (folder / "artifacts").glob("**/job_events")
        self.events = sorted((json.loads(f.read_text()) for f in results.glob("*.json")), key=lambda e: e["counter"])
        self.status = (results.parent / "status").read_text()
        self.output = "\n".join(event.get("stdout", "") for event in self.events)
        self.artifacts = {}
        for event in self.of_kind("playbook_on_stats"):
            self.artifacts = event["artifact_data"]

    def of_kind(self, kind):
        return [event["event_data"] for event in self.events if event["event"] == kind]

    def hosts(self, task):
        """Where the task succeeded, in order."""
        return [event["host"] for event in self.of_kind("runner_on_ok") if event["task"].endswith(task)]

    @property
    def nodes(self):
        assert "vllm" in self.artifacts, self.output
        return self.artifacts["vllm"]["nodes"]

    @property
    def results(self):
        return {host: node["result"] for host, node in self.nodes.items()}


class Controller:
    def __init__(self, folder, project, fleet):
        self.folder, self.project, self.fleet = folder, project, fleet
        self.resources = resources(project)
        kinds = ("job_templates", "workflow_job_templates")
        self.templates = {each["name"]: each for kind in kinds for each in self.resources[kind]}
        self.variables = {}
        self.api_key = None

    def _credential(self):
        (kind,) = self.resources["credential_types"]
        injected = kind["injectors"]["extra_vars"].items() if self.api_key else []
        return {name: jinja2.Template(text).render(api_key=self.api_key) for name, text in injected}

    def _prepare(self, private, template, variables):
        shutil.copytree(self.project, private / "project", symlinks=True, ignore=shutil.ignore_patterns(".git"))
        hosts = {name: host.inventory() for name, host in self.fleet.hosts.items()}
        inventory = {
            "gpu-nodes": {"hosts": list(hosts), "vars": {**self.variables, "ansible_become": False}},
            "others": {"hosts": ["other"], "vars": {"ansible_connection": "local", "ansible_become": False}},
            "_meta": {"hostvars": hosts},
        }
        for name in ("inventory", "env"):
            (private / name).mkdir()
        script = private / "inventory" / "hosts"
        script.write_text(f"#!/bin/sh\ncat <<'END'\n{json.dumps(inventory)}\nEND\n")
        script.chmod(0o755)
        meta = {"awx_project_revision": clones.head(self.project)}
        (private / "env" / "extravars").write_text(
            yaml.dump({**variables, **self._credential(), **meta}, Dumper=_Dumper)
        )
        flags = {"--check": template["job_type"] == "check", "--diff": template.get("diff_mode")}
        flags["--become"] = template["become_enabled"]
        words = ["--limit", template["limit"], f"--forks={template['forks']}", *(f for f in flags if flags[f])]
        (private / "env" / "cmdline").write_text(" ".join(words))

    def run(self, name, variables, **overrides):
        template = {**self.templates[name], **overrides}
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self.folder))
        self._prepare(folder / "sent", template, variables)
        env = clones.environment(folder / "home")
        # AWX sets this, which hides the path in the project's ansible.cfg.
        env["ANSIBLE_COLLECTIONS_PATH"] = str(folder / "requirements_collections")
        env["ANSIBLE_NOCOLOR"] = "true"
        stream = b""
        for phase in (
            ["transmit", folder / "sent", "--playbook", template["playbook"]],
            ["worker", "--private-data-dir", folder / "worker"],
            ["process", folder / "received"],
        ):
            command = ["ansible-runner", *phase]
            done = subprocess.run(command, cwd=folder, env=env, input=stream, capture_output=True, check=False)
            assert phase[0] != "transmit" or done.returncode == 0, done.stderr
            stream = done.stdout
            if phase[0] == "transmit":  # the worker has only the stream
                shutil.rmtree(folder / "sent")
        return Job(folder / "received")

    def launch(self, name, **answers):
        return self.run(name, survey(self.templates[name], **answers))

    def workflow(self, name):
        """Its nodes, along their success links."""
        nodes = {node["identifier"]: node for node in self.templates[name]["related"]["workflow_nodes"]}
        following = {
            identifier: [each["identifier"] for each in node.get("related", {}).get("success_nodes", [])]
            for identifier, node in nodes.items()
        }
        chain = list(nodes.keys() - {each for successors in following.values() for each in successors})
        for identifier in chain:
            chain += following[identifier]
        return [nodes[identifier] for identifier in chain]
