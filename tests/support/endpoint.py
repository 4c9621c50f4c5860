"""The router on loopback: the product's code and the real HAProxy, with child processes in place of the units."""

import getpass
import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from ansible_collections.fleetops.vllm.plugins.module_utils._base import processes
from ansible_collections.fleetops.vllm.plugins.module_utils._router import haproxy
from ansible_collections.fleetops.vllm.plugins.module_utils._router.membership import Membership, Move
from ansible_collections.fleetops.vllm.plugins.module_utils._router.roster import Member, Settings
from ansible_collections.fleetops.vllm.plugins.module_utils._router.service import Order, Service
from ansible_collections.fleetops.vllm.plugins.module_utils._store.store import Store
from ansible_collections.fleetops.vllm.plugins.module_utils._supervisor import systemctl
from ansible_collections.fleetops.vllm.plugins.plugin_utils._router import certificates

from tests.support.fleet import free_port
from tools.lab import host
from tools.layout import CHECKOUT

KEY = "the-key"
SCRIPT = (CHECKOUT / "files" / "route.lua").read_text()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while not pieces or pieces[-1]:
            pieces.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(pieces)

    def reply(self, status, value):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        owner, body = self.server.owner, self.body()
        if self.path == "/health":
            return self.reply(owner.health, "")
        if owner.keys and self.headers.get("Authorization", "")[len("Bearer ") :] not in owner.keys:
            return self.reply(401, "")
        if self.path == "/v1/models":
            return self.reply(200, {"data": [{"id": model, "created": free_port()} for model in owner.models]})
        owner.received.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
        if self.path.startswith("/v1/responses/") and self.path.split("/")[3] not in owner.responses:
            return self.reply(404, owner.name)
        return owner.answer(self)

    do_POST = do_DELETE = do_OPTIONS = do_GET


class Recorder:
    """A server that keeps what it receives, and answers with its name."""

    def __init__(self, name, models=("m",), keys=(KEY,), tls=None):
        self.name, self.models, self.keys, self.tls, self.port = name, models, keys, tls, free_port()
        self.received, self.responses, self.health = [], [], 200
        self.answer = lambda handler: handler.reply(200, name)
        self.start()

    def start(self):
        self.server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self.server.owner, self.server.handle_error = self, lambda *args: None
        self.server.socket.listen(128)
        if self.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.tls["ssl_certfile"], self.tls["ssl_keyfile"])
            self.server.socket = context.wrap_socket(self.server.socket, server_side=True)
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    @property
    def member(self):
        trust = self.tls and certificates.trust(Path(self.tls["ssl_certfile"]).read_text(), self.name)
        return Member(f"http{'s' * bool(self.tls)}://127.0.0.1:{self.port}", trust=trust)


class _Unit:
    file = "/nonexistent/vllm-router.service"

    def __init__(self, folder, role, wants=None):
        self.folder, self.role, self.wants, self.child, self.files = folder, role, wants, None, None

    def foreign(self, mark):
        return None

    def main(self):
        return self.child

    def is_current(self, files):
        return files == self.files

    def install(self, files):
        self.files = files

    def start(self):
        if self.wants and not self.wants.child:
            self.wants.start()
        running = getattr(haproxy.HAProxy(Store(f"{self.folder}/state"), "run", ""), self.role)
        with open(self.folder / "log", "ab") as log:
            argv = [haproxy.program(), "-W", "-f", running.file]
            self.child = subprocess.Popen(argv, stdout=log, stderr=log, start_new_session=True)
        assert processes.wait_until(running.stamp, 10, 0.01), self.log_tail(20, 0)

    def control(self, verb, timeout):
        self.child.send_signal({"reload": signal.SIGUSR2}[verb])

    def stop(self, timeout):
        if self.child:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
        self.child = None

    def log_tail(self, lines, since):
        return (self.folder / "log").read_text().splitlines()[-lines:]


class Endpoint:
    def __init__(self, folder, units, stack):
        self.store, self.units, self.stack, self.servers = Store(f"{folder}/state"), units, stack, []
        self.port, self.metrics_port, self.context = free_port(), free_port(), None

    def server(self, *args, **kwargs):
        self.servers.append(Recorder(*args, **kwargs))
        self.stack.callback(self.servers[-1].stop)
        return self.servers[-1]

    def install(self, keys=(KEY,), certificate="", check_mode=False, members=None, timeout=5, **settings):
        places = {"listen": "127.0.0.1", "port": self.port, "metrics_listen": "127.0.0.1"}
        usual = {"policy": "round_robin", "request_timeout": 20, "stop_timeout": 1, "allow_unauthenticated": False}
        given = Settings("run", metrics_port=self.metrics_port, **{**places, **usual, **settings})
        order = Order("gate", given, members or {each.name: each.member for each in self.servers}, [], timeout)
        outcome = Service(self.store, order, SCRIPT, list(keys), certificate).install(check_mode)
        for each in self.servers:
            each.received.clear()
        return outcome

    def about(self, server, keys=(KEY,), timeout=5, stays_out=False):
        move = Move("gate", server.name, server.member, timeout, stays_out)
        return Membership(self.store, move, SCRIPT, list(keys), False)

    def peak_mib(self):
        masters = [processes.get(unit.child.pid) for unit in self.units.values()]
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes.with_descendants(masters))
        return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024

    def connect(self):
        if self.context:
            return http.client.HTTPSConnection("localhost", self.port, timeout=30, context=self.context)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def ask(self, body=None, path="/v1/completions", key=KEY, method=None, headers=(), connection=None):
        """The status, and the answer's JSON. A body of bytes, or of pieces of them, is sent as it is."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        sent = {**({"Authorization": f"Bearer {key}"} if key else {}), **dict(headers)}
        if isinstance(body, dict):
            sent["Content-Type"] = "application/json"
        with ExitStack() as stack:
            connection = connection or stack.enter_context(closing(self.connect()))
            with suppress(BrokenPipeError, ConnectionResetError):  # after a refusal, which can still be read
                connection.request(method or ("GET" if body is None else "POST"), path, data, sent)
            answer = connection.getresponse()
            text = answer.read()
            return answer.status, text if text[:1] in b"<" else json.loads(text)

    def answering(self, body=None, **more):
        answers = [self.ask({"model": "m"} if body is None else body, **more) for __ in range(2 * len(self.servers))]
        return {value if status == 200 else status for status, value in answers}


@contextmanager
def endpoint():
    if not haproxy.program():
        host.install_programs({"haproxy": "haproxy"})
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="endpoint-"))  # a socket's path must be short
        stack.callback(shutil.rmtree, folder)
        folder.chmod(0o755)
        core = _Unit(folder, "core")
        units = {"run": _Unit(folder, "door", core), "run-core": core}
        for name, unit in units.items():
            (folder / name).mkdir()
            stack.callback(unit.stop, 0)
        stack.enter_context(patch.object(systemctl, "Unit", units.get))
        stack.enter_context(patch.object(Service, "_refuse_host", lambda self: None))
        stack.enter_context(patch.object(haproxy, "RUN", str(folder)))
        if os.geteuid():
            stack.enter_context(patch.object(haproxy, "ACCOUNT", getpass.getuser()))
        yield Endpoint(folder, units, stack)
