"""Command lines and rehearsals against a real vLLM's parser. None has a GPU, so each release is an image's."""

import json
import os
import subprocess

from tests.support.pack_files import refusal
from tests.support.played_node import PlayedNode
from tools import install, runtimes
from tools.layout import MODEL, VENDOR_PYTHON, VENDOR_SITE

# Prints the switches that are on or left to vLLM by default, all switches, the short flags, and for each
# spelling of a flag its first long name and whether it takes no value.
SURVEY = """
import argparse, importlib, json, sys
from vllm.platforms import current_platform
current_platform.device_type = "cpu"
entry = importlib.import_module(sys.argv[1])
parser = entry.make_arg_parser(entry.FlexibleArgumentParser())
kinds = {"BooleanOptionalAction", "StoreBoolean"}
found = [a for a in parser._actions if kinds & {k.__name__ for k in type(a).__mro__}]
switches = {a.option_strings[0][2:]: a.default for a in found}
short = {s[1:]: a.option_strings for a in parser._actions for s in a.option_strings if s[1] != "-"}
long = lambda a: next(s[2:] for s in a.option_strings if s[1] == "-")
spellings = {s: [long(a), a.nargs == 0] for s, a in parser._option_string_actions.items() if long(a) != "help"}
print(json.dumps([switches, short, spellings]))
"""


class RealParser(PlayedNode):
    def __init__(self, folder, series):
        is_old = series == install.VLLM_VERSION
        super().__init__(folder, python=VENDOR_PYTHON if is_old else runtimes.python(series))
        self.site, self.series = folder / "real", series
        install.copy_vllm(self.site, VENDOR_SITE if is_old else runtimes.site(series))
        self.env = {"PYTHONPATH": str(self.site), "HF_HUB_OFFLINE": "1"}

    def survey(self):
        entry = "openai.api_server" if self.series == install.VLLM_VERSION else "cli.serve"
        env = {**os.environ, **self.env, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        printed = subprocess.check_output([self.python, "-c", SURVEY, f"vllm.entrypoints.{entry}"], env=env)
        return json.loads(printed.splitlines()[-1])

    def rehearse(self, args):
        image = {"vllm_service_manager": "baked", "vllm_host": "0.0.0.0", "vllm_roots": "active"}
        return super().rehearse(vllm_args=args, vllm_model=str(MODEL), **image)["result"] == "rehearsed"

    def refusal(self, args):
        return refusal(self.rehearse, args)

    def read(self, path):
        return (self.site / path).read_bytes() if (self.site / path).exists() else None
