"""A fleet under tests/support/player.py, behind a balancer that is a set, with a line to each node that can be cut."""

from ansible.errors import AnsibleConnectionFailure
from ansible_collections.fleetops.vllm.plugins.plugin_utils._rollout import link, moving, sentry

from tests.support.fleet import Fleet, release_pack
from tests.support.pack_files import write_files
from tests.support.player import Player, run_module


class PlayedFleet(Fleet):
    def __init__(self, folder, count, monkeypatch):
        super().__init__(folder, count)
        monkeypatch.setattr(moving, "SETTLE_SECONDS", 0)
        monkeypatch.setattr(link, "PAUSE", 0.01)
        monkeypatch.setattr(link, "RECONNECT_SECONDS", 0.02)
        monkeypatch.setattr(sentry, "place", self.place_sentry)
        monkeypatch.setattr(sentry, "stands", self.sentry_stands)
        self.sentries = {}
        write_files(folder, {"out.yml": "- hook: out\n", "in.yml": "- hook: in\n"})
        self.hooks = {
            "vllm_before_drain_tasks": str(folder / "out.yml"),
            "vllm_after_verify_tasks": str(folder / "in.yml"),
        }
        self.out = set()  # of the balancer
        self.failing_hooks = []  # each (host, word) fails once
        self.unreachable = set()
        self.events = []  # (host, what) for each hook, and each call to a node
        self.before = self.after = lambda host, what: None  # around each of those

    def pack(self, version, faults=""):
        folder = self.folder / "packs" / f"{version}-{faults}" / "release"
        return str(folder) if folder.exists() else release_pack(folder, faults, str(version))

    def play(self, playbook, limit=None, check_mode=False, **variables):
        inventory = {name: {**host.inventory(), **variables} for name, host in self.hosts.items()}
        chosen = {name: inventory[name] for name in inventory if limit is None or name in limit}
        return Player(chosen, self.execute, self.hook, check_mode, inventory).play(playbook)

    def deploy(self, version, faults="", **options):
        return self.play("deploy", vllm_packs=[self.pack(version, faults)], **options)

    def execute(self, host, module, args, check_mode):
        what = args.get("call", {}).get("operation", "").replace("_", " ") or module.rpartition(".")[2]
        self.before(host, what)
        if host in self.unreachable:
            raise AnsibleConnectionFailure("No route to host")
        self.events.append((host, what))
        result = self.on_node(host, module, args, check_mode)
        self.after(host, what)
        return result

    def place_sentry(self, post, caller, args):
        """It counts as one call. In place of a process that waits, the node is asked whether it would still wait."""
        self.events.append((caller.host, "stand sentry"))
        args["call"]["arguments"][-1] = 0
        self.sentries[post] = caller.host, args

    def sentry_stands(self, post):
        host, args = self.sentries.pop(post, (None, None))
        if host and host not in self.unreachable and self.on_node(host, "rollout", args, False).get("answer"):
            self.sentries[post] = host, args
        return post in self.sentries

    def on_node(self, host, module, args, check_mode):
        return run_module(module, args, check_mode)

    def hook(self, host, word):
        self.before(host, word)
        self.events.append((host, word))
        if (host, word) in self.failing_hooks:
            self.failing_hooks.remove((host, word))
            return {"failed": True, "msg": "The balancer said no."}
        (self.out.add if word == "out" else self.out.discard)(host)
        self.after(host, word)
        return {}

    def drop_connection(self):
        raise AnsibleConnectionFailure("Connection reset by peer")

    def once(self, side, host, what, action):
        """Run `action` just `before` or `after` the next such event."""

        def trigger(*event):
            if event == (host, what):
                setattr(self, side, lambda host, what: None)
                action()

        setattr(self, side, trigger)

    def version_on_disk(self, name):
        return (self.hosts[name].site / "vllm/__init__.py").read_text().partition("RELEASE = ")[2].strip("'\n") or None

    def versions(self):
        """What each node serves now, or None."""
        return [self.version_on_disk(name) if host.listens() else None for name, host in self.hosts.items()]
