"""HAProxy's configurations for a roster. Users' names and keys reach them only as digests, or escaped for Lua.

The core chooses a server. It needs buffers that hold a whole body, and HAProxy fills a buffer before any rule sees a
key. So the ports belong to the door, a second HAProxy with small buffers, which lets in only what has a key.
"""

from __future__ import annotations

import hashlib
import json
import os
import ssl
from typing import Iterable, Iterator, NamedTuple
from urllib.parse import urlsplit

from .._base.errors import FleetError, given
from .roster import Roster, Trust

MAX_BODY_MIB = 64
MAX_HEAD_KIB = 60
PARTS = "parts"  # in the state folder: the files that the configuration names, each by its hash
CONTROL = "control.sock"  # in each run folder
CORE = "-core"  # ends the names of its unit and its run folder
# For each, how HAProxy balances, and whether route.lua keeps a conversation on one server.
POLICIES = {
    "round_robin": ("roundrobin", None),
    "random": ("random(1)", None),
    "power_of_two": ("random(2)", None),
    "cache_aware": ("leastconn", "unless_busy"),
    "consistent_hash": ("leastconn", "always"),
}
CHECKED = " check inter 1s fastinter 200ms downinter 1s rise 1 fall 2 observe layer4 error-limit 1 on-error mark-down"
# vLLM has routes that load code, change weights and pause the engine, also under /v1. So these are exact.
API = (
    "/v1/completions /v1/completions/render /v1/completions/derender /inference/v1/generate /invocations",
    "/v1/chat/completions /v1/chat/completions/batch /v1/chat/completions/render /v1/chat/completions/derender",
    "/v1/responses /v1/responses/render /v1/messages /v1/messages/count_tokens /v1/messages/render /cohere/v2/chat",
    "/v1/embeddings /v2/embed /pooling /classify /score /v1/score /generative_scoring /rerank /v1/rerank /v2/rerank",
    "/v1/audio/transcriptions /v1/audio/translations /v1/realtime /v1/decisions /v1/systemone",
    "/tokenize /detokenize /v1/models /health",
)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest().upper()  # as HAProxy writes one


def server_name(member: str) -> str:
    """For logs and metrics. route.lua ranks servers by its last eight digits."""
    plain = "".join(each if each.isascii() and (each.isalnum() or each in "_.-") else "_" for each in member)
    return f"{plain[:80]}_{_digest(member)[:8]}"


def _lua(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"[{_lua(name)}] = {_lua(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(_lua, value)) + "}"
    if isinstance(value, str):
        data = value.encode(errors="surrogatepass")
        return '"' + "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\{byte:03}" for byte in data) + '"'
    return "nil" if value is None else str(value)


def _refusal(status: int, message: str) -> str:
    body = json.dumps({"error": {"message": message, "type": "RouterError", "code": status}})
    return f"status {status} content-type application/json string '{body}'"


_DOWN = _refusal(503, "No server of this model is up.")
_TOO_LARGE = _refusal(413, f"The body has more than {MAX_BODY_MIB} MiB.")


class Text(NamedTuple):
    stamp: str  # which the running HAProxy shows
    text: str


class Configuration:
    def __init__(self, roster: Roster, script: str, folder: str, run_folder: str, user: str) -> None:
        self.roster, self.folder, self.run_folder, self.user = roster, folder, run_folder, user
        self.parts: dict[str, str] = {}  # their texts, by path
        self.pools: dict[str, list[str]] = {}  # the members that are in, by backend
        self.own = f"mode 600 user {user}"
        self.keyed = {_digest(key): found for key in roster.keys or [""] if (found := self._routes(key))}
        self.door, self.core = self._door(), self._core(script)

    def _part(self, text: str, suffix: str) -> str:
        path = os.path.join(self.folder, PARTS, f"{_digest(text)[:32]}.{suffix}")
        self.parts[path] = text
        return path

    def _pool(self, names: Iterable[str]) -> dict[str, object]:
        """Models that have the same servers share one."""
        listed = sorted(names)
        name = f"pool_{_digest(json.dumps(listed))[:8]}"
        self.pools[name] = [each for each in listed if not self.roster.members[each].is_out]
        is_given_up = listed and all(self.roster.members[each].stays_out for each in listed)
        wait = 0 if is_given_up else self.roster.settings.request_timeout
        return {"name": name, "servers": list(map(server_name, self.pools[name])), "wait": wait}

    def _routes(self, key: str) -> tuple[dict[str, object], str] | None:
        """Where a client with this key is sent, and its answer to /v1/models. None if every server would refuse it."""
        members = {name: member for name, member in sorted(self.roster.members.items()) if member.accepts(key)}
        if not members and all(member.cards for member in self.roster.members.values() if member.url):
            return None
        # One that is stopped or removed may have a model that the others have left behind.
        current = [member for member in members.values() if not member.stays_out] or list(members.values())
        cards = {card["id"]: card for member in current for card in member.cards}
        models = dict.fromkeys(model for member in members.values() for model in member.models)
        pools = {model: self._pool(name for name in members if model in members[name].models) for model in models}
        is_one_model = len({member.models[0] for member in current}) <= 1
        other = self._pool(members) if is_one_model else None
        own = {model: pool for model, pool in pools.items() if pool != other}
        routes = {"models": own, "all": self._pool(members), "other": other}
        if not cards:
            return routes, _refusal(503, "No server has answered the router yet.")
        listing = self._part(json.dumps({"object": "list", "data": list(cards.values())}, sort_keys=True), "json")
        return routes, f"status 200 content-type application/json file {listing} hdr access-control-allow-origin *"

    def _text(self, run: str, settings: str, proxies: str) -> Text:
        """`settings` are further global ones."""
        text = f"""\
  user {self.user}
  group {self.user}
  log stdout format raw daemon
  stats socket {run}/{CONTROL} mode 600 level admin expose-fd listeners
{settings}

defaults
  mode http
  timeout connect 3s
  timeout check 10s
  timeout http-request 20s
  timeout http-keep-alive 620s
  timeout client {self.roster.settings.request_timeout}s
  option abortonclose
  # Otherwise the pieces of a stream are gathered for up to 200 ms.
  option http-no-delay
  # On a connection that is used again, a request that was lost cannot be told from one that was begun.
  option http-server-close
  retry-on conn-failure
  http-error {_refusal(408, "The request did not arrive in time.")}
  http-error {_refusal(502, "The server ended without an answer. The request was not sent to another.")}
  http-error {_DOWN}
  http-error {_refusal(504, "No server answered within vllm_router_request_timeout.")}
{proxies}

# After a reload, the socket is the new process's.
backend successor
  server again unix@{run}/again.sock
"""
        stamp = _digest(text)
        return Text(stamp, f"# Made by fleetops.vllm, which overwrites it.\nglobal\n  description {stamp}\n{text}")

    def _clients(self, run: str) -> str:
        """How both begin."""
        key = "req.fhdr(authorization),bytes(7),sha2(256),hex if { req.fhdr(authorization) -i -m beg 'bearer ' }"
        has_key = "\n".join(f"  acl has_key var(txn.key) -m str {digest}" for digest in self.keyed or ["none"])
        api = "\n".join(f"  acl api path {paths}" for paths in API)
        return f"""
frontend clients
  bind unix@{run}/again.sock {self.own}
  log global
  option httplog
  option dontlog-normal
  option dontlognull
  option disable-h2-upgrade
  option idle-close-on-response
{has_key}
{api}
  acl api path_reg '^/v1/responses/[A-Za-z0-9_-]+(/cancel)?$'
  acl is_replaced stopping
  http-request allow if is_replaced
  http-request return status 204 hdr access-control-allow-origin * hdr access-control-allow-headers \
'authorization, *' if api METH_OPTIONS
  http-request set-var(txn.key) {key if self.roster.keys else f"str({_digest('')})"}
  http-request return {_refusal(401, "The key is missing or wrong.")} unless has_key
  http-request return {_refusal(404, "The router passes on only the API.")} if !api or !METH_GET !METH_POST
  http-request return {_TOO_LARGE} if {{ req.hdr_val(content-length) gt {MAX_BODY_MIB << 20} }}"""

    def _door(self) -> Text:
        roster, settings, core = self.roster, self.roster.settings, self.run_folder + CORE
        tls = f" ssl crt {self._part(roster.certificate, 'pem')} alpn http/1.1" if roster.certificate else ""
        proxies = f"""\
  # The core has the limit.
  timeout server 24d
{self._clients(self.run_folder)}
  bind {settings.listen}:{settings.port}{tls}
  use_backend successor if is_replaced
  default_backend core

backend core
  server core unix@{core}/again.sock

listen metrics
  bind {settings.metrics_listen}:{settings.metrics_port}
  option disable-h2-upgrade
  acl has_body req.hdr_val(content-length) gt 0
  acl has_body req.hdr(transfer-encoding) -m found
  http-request deny if has_body
  server core unix@{core}/metrics.sock maxconn 8"""
        limits = f"  ssl-default-bind-options ssl-min-ver TLSv1.2\n  tune.bufsize {(MAX_HEAD_KIB + 4) << 10}"
        return self._text(self.run_folder, limits, proxies)

    def _core(self, script: str) -> Text:
        roster, settings, run = self.roster, self.roster.settings, self.run_folder + CORE
        balance, stays = POLICIES[settings.policy]
        constants = {
            "ROUTES": {digest: routes for digest, (routes, __) in self.keyed.items()},
            "STAYS": stays,
            "ASK": f"unix@{run}/ask.sock",
        }
        lua = "".join(f"local {name} = {_lua(value)}\n" for name, value in constants.items()) + script
        everyone = self._pool(name for name, member in roster.members.items() if member.url and member.cards)["name"]
        lines = [
            f"""\
  timeout server {settings.request_timeout}s
  retries {len(roster.members) + 2}
  option redispatch 1
{self._clients(run)}
  acl is_up always_false""",
            *(f"  acl is_up srv_is_up({everyone}/{server_name(name)})" for name in self.pools[str(everyone)]),
            "  http-request return status 200 if { path /health } is_up",
            f"  http-request return {_DOWN} if {{ path /health }}",
            *(
                f"  http-request return {listing} if {{ path /v1/models }} {{ var(txn.key) -m str {digest} }}"
                for digest, (__, listing) in self.keyed.items()
            ),
            f"""\
  http-request wait-for-body time {settings.request_timeout}s
  http-request return {_TOO_LARGE} if {{ req.body_len gt {MAX_BODY_MIB << 20} }}
  http-request lua.route
  http-request allow if is_replaced
  http-request return {_refusal(404, "No server has this model. /v1/models lists them.")} \
if {{ var(txn.refusal) -m str unknown }}
  http-request return {_refusal(400, "The request must name a model. /v1/models lists them.")} \
if {{ var(txn.refusal) -m str unnamed }}
  http-request return {_DOWN} unless {{ var(txn.pool) -m found }}
  use_backend successor if is_replaced
  use_backend %[var(txn.pool)]

listen ask
  bind unix@{run}/ask.sock {self.own}
  use-server %[req.hdr(server)] if TRUE""",
            *self._servers(self.pools[str(everyone)], ""),
            f"""
frontend metrics
  bind unix@{run}/metrics.sock {self.own}
  http-request use-service prometheus-exporter""",
        ]
        for name, members in self.pools.items():
            lines += [
                f"\nbackend {name}\n  balance {balance}\n  option httpchk\n  http-check send meth GET uri /health",
                "  use-server %[var(txn.server)] if { var(txn.server) -m found }",
                *self._servers(members, CHECKED),
                "  # If the last server refuses the connection, the request comes in again, and waits.",
                f"  server again unix@{run}/again.sock backup",
            ]
        limits = f"""\
  max-spread-checks 100ms
  # A body must fit, since its model may come last. Only the pages that are written take memory.
  tune.bufsize {(MAX_BODY_MIB + 1) << 20}
  lua-load-per-thread {self._part(lua, "lua")}"""
        return self._text(run, limits, "\n".join(lines))

    def _servers(self, names: list[str], options: str) -> Iterator[str]:
        for name in names:
            member = self.roster.members[name]
            tls = self._verifying(name, member.trust) if member.trust else ""
            yield f"  server {server_name(name)} {member.address}:{urlsplit(given(member.url)).port}{tls}{options}"

    def _verifying(self, name: str, trust: Trust) -> str:
        authorities = self._part(trust.authorities, "pem") if trust.authorities else _machines_authorities()
        if not authorities:
            raise FleetError(
                f"Nothing here can vouch for the certificate of {name}. Append its authority's certificate to its "
                "ssl_certfile, or install the package ca-certificates on the router's host."
            )
        host = "".join(f"\\x{byte:02x}" for byte in trust.name.encode())
        return f" ssl verify required ca-file {authorities} alpn http/1.1" + f" verifyhost {host}" * bool(host)


def _machines_authorities() -> str | None:
    """Debian and Ubuntu keep theirs in OpenSSL's folder, and not all of them give it a file of its own."""
    usual = ssl.get_default_verify_paths()
    bundle = os.path.join(usual.capath or usual.openssl_capath, "ca-certificates.crt")
    return usual.cafile or (bundle if os.path.isfile(bundle) else None)
