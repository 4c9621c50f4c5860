"""The one node of a played fleet. Each playbook returns the node's published result, or raises its failure."""

import itertools
import os
import traceback

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError

from tests.support.fleet import Host, release_pack
from tests.support.played_fleet import PlayedFleet

NAME = "node1"


class PlayedNode(Host):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self._patches, self._numbers = pytest.MonkeyPatch(), itertools.count(1)
        self.fleet = PlayedFleet(folder, 0, self._patches)
        self.fleet.hosts[NAME] = self
        self.variables.update(vllm_stop_timeout=1, vllm_ready_timeout=60)
        self.key = None
        self.last = None  # the result of the latest playbook, also where that has failed

    def inventory(self):
        return {**super().inventory(), "vllm_api_key": self.key}

    def pack(self, faults="", **keys):
        number = next(self._numbers)
        return release_pack(self.folder / "packs" / str(number) / "release", faults, str(number), **keys)

    def play(self, playbook, **variables):
        run = self.fleet.play(playbook, **variables)
        self.last = {**run.data["nodes"][NAME], "lines": run.lines}
        if run.failed:
            raise FleetError(self.last["failure"])
        return self.last

    def deploy(self, *packs, **variables):
        return self.play("deploy", vllm_packs=list(packs), **variables)

    def rehearse(self, *packs, **variables):
        return self.deploy(*packs, vllm_rehearse_only=True, **variables)

    def predict(self, *packs, **variables):
        return self.deploy(*packs, check_mode=True, **variables)

    def verify(self, **variables):
        """The names of the checks that have passed."""
        summary = self.play("verify", **variables)["summary"]
        return [name for name in summary.partition(": ")[2].partition(". ")[0].split(", ") if " " not in name]

    def status(self):
        """Also of a server that is down, or whose files have drifted."""
        try:
            self.play("status")
        except FleetError:
            if "status" not in self.last:
                raise
        return self.last["status"]

    def once(self, side, what, action):
        self.fleet.once(side, NAME, what, action)

    def killed(self, side, what, function, *arguments, **options):
        """Runs a playbook on a controller that dies just `before` or `after` a call or a hook."""
        controller = os.fork()
        if controller == 0:
            try:
                worker = os.fork()  # as in Ansible, the run is known by the worker's parent
                if worker:
                    os._exit(os.waitpid(worker, 0)[1] != 0)
                self.once(side, what, lambda: os._exit(0))
                function(*arguments, **options)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        assert os.waitpid(controller, 0)[1] == 0, f"the run never came to {what}"

    def close(self):
        self.stop()
        self._patches.undo()
