"""Someone with the collection installed, in a folder that has only their inventory."""

import json
import re

from tests.support import clones
from tests.support.pack_files import write_files


class User:
    def __init__(self, host, home, programs=clones.CONTROLLER):
        self.host = host
        self.folder = write_files(host.folder / "work", {})
        self.env = clones.environment(home, programs)
        self.foreign_warnings = []

    def play(self, playbook, *words, status=0):
        inventory = {"servers": {"hosts": {"node1": self.host.inventory()}}}
        (self.folder / "hosts.json").write_text(json.dumps(inventory))
        command = ["ansible-playbook", "-i", "hosts.json", playbook, *words]
        output = clones.run(*command, cwd=self.folder, env=self.env, status=status)
        warnings = re.findall(r"WARNING\]: (.*)", output)
        assert all(text.startswith(tuple(self.foreign_warnings)) for text in warnings), output
        return output
