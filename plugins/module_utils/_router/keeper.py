"""The router's service: runs vllm-router, checks keys for it, and keeps its workers equal to the roster.

vllm-router remembers no worker, does not start unless one of those that it is given is up, and has no key of its own:
it can only ask a URL whether a client's is good. This program imports nothing of ours. Its settings are its standard
input, which systemd opens as root.
"""

from __future__ import annotations

import hmac
import http.client
import importlib
import json
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Collection
from urllib.parse import quote, urlsplit

ROSTER = "members.json"  # in the state folder
REPORT = "report.json"  # in the unit's runtime folder, which systemd empties at each start
POLICIES = {
    "round_robin": "RoundRobin",
    "random": "Random",
    "power_of_two": "PowerOfTwo",
    "cache_aware": "CacheAware",
    "consistent_hash": "ConsistentHash",
}
PROBE_SECONDS = 3
PASS_SECONDS = 1.0
TICK_SECONDS = 0.05


def ask(url: str, path: str, key: str = "", body: object = None, timeout: float = 10) -> tuple[int, str]:
    """The status and the text, or 0 and why there is none. With a body it is a POST. http.client knows no proxy."""
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    data = None if body is None else json.dumps(body)
    try:
        with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)) as connection:
            connection.request("GET" if data is None else "POST", path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
    except (OSError, UnicodeError, http.client.HTTPException) as error:
        return 0, str(error) or repr(error)


def ailments(urls: Collection[str]) -> dict[str, str]:
    """What is wrong with each of these servers that is not healthy."""
    with ThreadPoolExecutor(64) as pool:
        answers = zip(urls, pool.map(lambda url: ask(url, "/health", timeout=PROBE_SECONDS), urls))
        return {url: f"/health answers {code}" if code else text for url, (code, text) in answers if code != 200}


def own_url(listen: str, port: int) -> str:
    return f"http://{'127.0.0.1' if listen == '0.0.0.0' else listen}:{port}"


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class KeyServer(ThreadingHTTPServer):
    """Answers vllm-router's question whether a client's key is good."""

    request_queue_size = 4096

    def __init__(self, keys: list[str]) -> None:
        self.expected = [f"Bearer {key}".encode() for key in keys]
        super().__init__(("127.0.0.1", 0), KeyHandler)


class KeyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: KeyServer

    def do_GET(self) -> None:
        given = self.headers.get("Authorization", "").encode(errors="replace")
        self.send_response_only(200 if any(hmac.compare_digest(given, key) for key in self.server.expected) else 401)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args: Any, **kwargs: Any) -> None:
        """A malformed request could hold a key."""


class Keeper:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.keys = settings, settings["key"].splitlines()
        self.key = next(iter(self.keys), "")
        self.url = own_url(settings["listen"], settings["port"])
        self.roster = os.path.join(settings["state_dir"], ROSTER)
        self.revision, self.wanted = self._read()
        self.complaint = ""
        self.router = 0  # its process id
        self.is_stopping = False

    def run(self) -> int:
        keys = KeyServer(self.keys) if self.key else None
        first = sorted(self.wanted.difference(ailments(self.wanted)))
        self.router = os.fork()  # while there is no other thread
        if self.router == 0:
            self._route(first, keys)
            return 0
        signal.signal(signal.SIGTERM, self._stop)
        if keys:
            threading.Thread(target=keys.serve_forever, daemon=True).start()
        is_ready, due = False, 0.0
        while not os.waitpid(self.router, os.WNOHANG)[0]:
            if not self.is_stopping and (self._refresh() or time.monotonic() >= due) and self._reconcile():
                if not is_ready:
                    _tell_systemd(b"READY=1")
                is_ready, due = True, time.monotonic() + PASS_SECONDS
            time.sleep(TICK_SECONDS)
        return 0 if self.is_stopping else 1

    def _route(self, workers: list[str], keys: KeyServer | None) -> None:
        """The package's own launcher takes the key only in argv, and cannot have clients' keys checked."""
        if keys:
            keys.socket.close()
        settings, engine = self.settings, importlib.import_module("vllm_router_rs")
        engine.Router(
            workers,
            policy=getattr(engine.PolicyType, POLICIES[settings["policy"]]),
            host=settings["listen"],
            port=settings["port"],
            prometheus_host=settings["metrics_listen"],
            prometheus_port=settings["metrics_port"],
            request_timeout_secs=settings["request_timeout"],
            # On routes that it does not know, it sends this key in place of the client's: never set it alone.
            api_key=self.key or None,
            api_key_validation_urls=[f"http://127.0.0.1:{keys.server_port}/"] if keys else [],
            worker_startup_timeout_secs=PROBE_SECONDS,
            worker_startup_check_interval=1,
            health_check_interval_secs=2,
            health_success_threshold=1,
            # An open circuit shows nowhere, and would keep requests from a server that has been put back.
            disable_circuit_breaker=True,
            # A request that kills an engine would go on to kill the others.
            disable_retries=True,
            log_level="warn",
        ).start()

    def _stop(self, *args: object) -> None:
        """vllm-router closes its port, and lets its requests end."""
        self.is_stopping = True
        os.kill(self.router, signal.SIGTERM)

    def _read(self) -> tuple[int, set[str]]:
        with open(self.roster, encoding="utf-8") as stream:
            roster = json.load(stream)
        members = roster["members"].values()
        return roster["revision"], {member["url"] for member in members if member["url"] and not member["is_out"]}

    def _refresh(self) -> bool:
        """Whether the roster has changed. While it cannot be read, the last one holds."""
        before, complaint = (self.revision, self.wanted), ""
        try:
            self.revision, self.wanted = self._read()
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            complaint = f"{self.roster} cannot be read, so the members stay as they are: {error!r}"
        if complaint and complaint != self.complaint:
            log(complaint)
        self.complaint = complaint
        return before != (self.revision, self.wanted)

    def _workers(self) -> dict[str, bool] | None:
        """Whether each is healthy. None while the router does not answer."""
        status, text = ask(self.url, "/workers", self.key)
        return {each["url"]: each["is_healthy"] for each in json.loads(text)["workers"]} if status == 200 else None

    def _order(self, verb: str, url: str) -> None:
        status, text = ask(self.url, f"/{verb}_worker?url={quote(url, safe='')}", self.key, {})
        log(text if status == 200 else f"Could not {verb} {url}: {text}")

    def _reconcile(self) -> bool:
        """One pass, and its report. False while the router does not answer."""
        workers = self._workers()
        if workers is None:
            return False
        for url in workers.keys() - self.wanted:
            self._order("remove", url)
        ailing = ailments([url for url in self.wanted if not workers.get(url)])
        for url in self.wanted.difference(workers, ailing):
            self._order("add", url)
        workers = self._workers()
        if workers is None:
            return False
        report = {"stamp": self.settings["stamp"], "revision": self.revision, "workers": workers, "ailments": ailing}
        path = os.path.join(os.environ["RUNTIME_DIRECTORY"], REPORT)
        with open(f"{path}.new", "w", encoding="utf-8") as stream:
            json.dump(report, stream)
        os.rename(stream.name, path)
        return True


def _tell_systemd(message: bytes) -> None:
    address = os.environ["NOTIFY_SOCKET"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.sendto(message, "\0" + address[1:] if address.startswith("@") else address)


if __name__ == "__main__":
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[variable]  # no proxy may see a key
    sys.exit(Keeper(json.load(sys.stdin)).run())
