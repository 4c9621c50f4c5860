"""What clients and servers see of the real HAProxy. molecule/systemd has the unit and the playbooks."""

import itertools
import json
import socket
import ssl
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._base.errors import FleetError
from ansible_collections.fleetops.vllm.plugins.module_utils._router import haproxy
from ansible_collections.fleetops.vllm.plugins.module_utils._router.configuration import (
    MAX_BODY_MIB,
    MAX_HEAD_KIB,
    POLICIES,
)
from ansible_collections.fleetops.vllm.plugins.module_utils._router.roster import Member
from ansible_collections.fleetops.vllm.plugins.plugin_utils._router.certificates import with_key

from tests.support import certificates
from tests.support.endpoint import KEY, endpoint
from tests.support.fleet import wait_for
from tests.support.traffic import traffic

pytestmark = pytest.mark.slow
ODD = 'org/módel "${HOME}" \'#%[src]\\\n😀'
ODD_KEY = "a 'key', \"with\" #$x %[src]\\"


@pytest.fixture
def gate():
    with endpoint() as made:
        yield made


@pytest.fixture(scope="class")
def mixed():
    with endpoint() as made:
        made.server("a", ["m", "adapter"], keys=[KEY, ODD_KEY])
        made.server("b")
        made.server("c $x\n'", [ODD])
        made.install([KEY, ODD_KEY])
        yield made


def received(gate):
    found = [request for server in gate.servers for request in server.received]
    for server in gate.servers:
        server.received.clear()
    return found


def form(*parts):
    shown = (b"--B b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts)
    return b"".join(shown) + b"--B b--\r\n"


def until_closed(handler, event):
    handler.connection.settimeout(10)
    with suppress(ConnectionResetError):
        handler.rfile.read(1)
    event.set()


def pem(flags):
    return with_key(Path(flags["ssl_certfile"]).read_text(), Path(flags["ssl_keyfile"]).read_bytes())


class TestTwoModels:
    def test_each_request_reaches_its_model_and_all_are_listed(self, mixed):
        found = [mixed.answering({"model": model}) for model in ("m", "adapter", ODD, "other", None)]
        assert found == [{"a", "b"}, {"a"}, {"c $x\n'"}, {404}, {400}]
        assert [card["id"] for card in mixed.ask(path="/v1/models")[1]["data"]] == ["m", "adapter", ODD]

    def test_a_key_reaches_only_the_servers_that_have_it(self, mixed):
        assert mixed.answering(key=ODD_KEY) == {"a"}
        assert [card["id"] for card in mixed.ask(path="/v1/models", key=ODD_KEY)[1]["data"]] == ["m", "adapter"]

    @pytest.mark.parametrize(
        "body",
        [
            rb'{"prompt": "\"model\": \"m\", \\", "model": "adapter"}',
            b'{"tools": [{"model": "m"}], "n": 1, "stream": true, "model"\n:\t"adapter" , "user": {"model": "m"}}',
            b'{"schema": ' + b'{"a": ["}", ' * 60 + b"1" + b"]}" * 60 + b', "model": "adapter"}',
            rb'{"model": "m", "mod\u0065l": "\u0061dapter"}',
            b'\xef\xbb\xbf {"model": "adapter"}',
            json.dumps({"model": ODD}, ensure_ascii=False).replace("/", "\\/").encode(),
            b'{"prompt": [' + b"12345," * 500_000 + b'1], "model": "adapter"}',
            b'{"prompt": "' + b"x" * ((MAX_BODY_MIB << 20) - 34) + b'", "model": "adapter"}',
        ],
        ids=["in a string", "nested", "deep", "twice", "a BOM", "escapes", "tokens", "at the limit"],
    )
    def test_the_model_is_read_as_the_server_reads_it(self, mixed, body):
        (owner,) = [server.name for server in mixed.servers if json.loads(body)["model"] in server.models]
        received(mixed)
        assert mixed.ask(body) == mixed.ask(iter([body[:9], body[9:]])) == (200, owner)
        assert [request.body == body for request in received(mixed)] == [True, True]

    @pytest.mark.parametrize(
        "body", [b"", b"{", b'{"model', b'{"model": ', b'{"model": "\\', b"[1]", b'{"a": [[', b"\xff"]
    )
    def test_a_broken_body_gets_a_400_or_a_404(self, mixed, body):
        assert mixed.ask(body)[0] in (400, 404)

    def test_a_form_is_routed_by_its_field(self, mixed):
        sound = bytes(range(256)) * 999 + b'; name="model"\r\n\r\nm\r\n'
        body = form((b'name="file"; filename="model"', sound), (b'name="model"', b"adapter"))
        kind = {"Content-Type": 'multipart/form-data; boundary="B b"'}
        received(mixed)
        assert mixed.answering(body, path="/v1/audio/transcriptions", headers=kind) == {"a"}
        assert {request.body for request in received(mixed)} == {body}

    @pytest.mark.parametrize("path", ["/v1/chat/completions?a=b%20c&d", "/v1/rerank", "/v1/responses", "/tokenize"])
    def test_a_request_arrives_as_it_was_sent(self, mixed, path):
        body = b"""{ "model":"m", "tools": [{"function": {"name": "f", "strict": true}}], "truncate_prompt_tokens": 1e0,
            "stream_options": {"continuous_usage_stats": true}, "messages": [{"reasoning_content": "\\u00e9"}],
            "response_format": {"type": "structural_tag"}}"""
        headers = {"x-request-id": "a, b", "host": "example", "accept-encoding": "gzip"}
        received(mixed)
        assert mixed.ask(body, path, headers=headers)[0] == 200
        (request,) = received(mixed)
        assert (request.method, request.path, request.body) == ("POST", path, body)
        added = {"authorization": f"Bearer {KEY}", "content-length": str(len(body)), "connection": "close"}
        assert dict(request.headers) == {**headers, **added}

    @pytest.mark.parametrize(
        "path",
        [
            *("/sleep", "/v1/load_lora_adapter", "/metrics", "/add_worker?url=x", "/remove_worker", "/workers", "/"),
            *("/v1/completions/../../sleep", "/v1/responses/../../sleep", "/v1/responses/%2e%2e%2f%2e%2e%2fsleep"),
            *("//v1/completions", "/v1/completions;/sleep", "/sleep?/v1/completions", "/v1/completions#/../../sleep"),
            "http://127.0.0.1/sleep",
        ],
    )
    def test_a_key_reaches_nothing_but_the_api(self, mixed, path):
        received(mixed)
        assert {mixed.ask({"model": "m"}, path)[0], mixed.ask(path=path)[0]} <= {400, 404} and not received(mixed)

    @pytest.mark.parametrize("value", [None, "Bearer", "Bearer wrong", f"Basic: {KEY}", KEY, f"Bearer {KEY}, x"])
    def test_nothing_is_reached_without_a_key(self, mixed, value):
        headers = {"Authorization": value} if value else {}
        received(mixed)
        for path in ("/v1/models", "/health", "/v1/completions", "/sleep"):
            assert {mixed.ask(body, path, "", headers=headers)[0] for body in (None, {"model": "m"})} == {401}
        assert mixed.ask(key="", method="OPTIONS", headers=headers)[0] == 204 and not received(mixed)

    def test_a_body_past_the_limit_gets_a_413(self, mixed):
        received(mixed)
        for body in (bytes((MAX_BODY_MIB << 20) + 1), iter([bytes(1 << 20)] * (MAX_BODY_MIB + 8))):
            status, answer = mixed.ask(body)
            assert status == 413 and f"{MAX_BODY_MIB} MiB" in answer["error"]["message"]
        assert not received(mixed)

    def test_a_stored_response_is_found_on_its_server(self, mixed):
        mixed.servers[1].responses.append("resp_1")
        assert {mixed.ask(path="/v1/responses/resp_1") for __ in range(4)} == {(200, "b")}
        assert mixed.answering(b"", path="/v1/responses/resp_1/cancel") == {"b"}
        for model in ({"model": "m"}, {}):
            assert mixed.answering({**model, "previous_response_id": "resp_1"}, path="/v1/responses") == {"b"}
        assert mixed.ask(path="/v1/responses/resp_2")[0] == 404

    def test_a_second_run_changes_nothing_and_the_metrics_name_the_servers(self, mixed):
        outcome = mixed.install([KEY, ODD_KEY])
        assert (outcome.changed, outcome.warnings, set(outcome.members.values())) == (False, [], {"in"})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{mixed.metrics_port}/metrics") as answer:
            assert b'server="b_' in answer.read()


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_client_without_a_key_cannot_fill_the_routers_buffers(gate, tmp_path, has_tls):
    gate.server("a")
    gate.install(certificate=pem(certificates.issue(tmp_path)) if has_tls else "")
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    line, rest, before = b" /v1/completions HTTP/1.1\r\nHost: x\r\n", b"x" * (1 << 16), gate.peak_mib()
    endless, length = b"POST" + line + b"X: ", b"Content-Length: 60000000\r\n\r\n"
    starts = [[b"GET /"], [endless], [b"\r\n\r\n" + endless], [b"POST" + line + length], [b"OPTIONS" + line + length]]
    starts += [[method + line + b"\r\n", endless] for method in (b"GET", b"OPTIONS")]
    starts += [[method + line + b"\r\n" + endless] for method in (b"GET", b"OPTIONS")]
    for port, (first, *later) in itertools.product([gate.port, gate.metrics_port], starts):
        plain = socket.create_connection(("127.0.0.1", port), 10)
        with context.wrap_socket(plain) if has_tls and port == gate.port else plain as client, suppress(OSError):
            client.sendall(first)
            for each in later:
                client.recv(1 << 16), client.sendall(each)
            for __ in range(800):
                client.sendall(rest)
        assert gate.peak_mib() - before < 10, (port == gate.port, first)


def test_headers_have_a_limit(gate):
    gate.server("a")
    gate.install()
    assert gate.ask({}, headers={"X": "x" * (MAX_HEAD_KIB << 10)}) == (200, "a")
    assert gate.ask({}, headers={"X": "x" * (MAX_HEAD_KIB + 5 << 10)})[0] in (400, 431)  # HAProxy's version decides


def test_a_core_that_is_gone_is_started_by_the_next_change(gate):
    server = gate.server("a")
    gate.install()
    gate.units["run-core"].stop(0)
    wait_for(lambda: gate.answering() == {503})
    gate.about(server).put_back()
    assert gate.answering() == {"a"}


def test_with_one_model_its_servers_judge_a_request_that_names_none_or_another(gate):
    gate.server("a", keys=()), gate.server("b", keys=())
    gate.install(keys=())
    assert gate.answering({}, key="") == gate.answering({"model": "other"}) == {"a", "b"}


def test_a_stream_is_passed_on_piece_by_piece_and_ends_with_its_client(gate):
    server, has_read, was_closed = gate.server("a"), threading.Event(), threading.Event()
    gate.install()

    def stream(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\ndata: 1\n\n\r\n")
        has_read.wait(10)
        handler.wfile.write(b"9\r\ndata: 2\n\n\r\n")
        until_closed(handler, was_closed)

    server.answer = stream
    with closing(gate.connect()) as connection:
        connection.request("POST", "/v1/completions", b"{}", {"Authorization": f"Bearer {KEY}"})
        answer = connection.getresponse()
        assert answer.read1() == b"data: 1\n\n"
        gate.about(server).take_out()
        has_read.set()
        assert answer.read1() == b"data: 2\n\n"
    assert was_closed.wait(5)


@pytest.mark.parametrize("ending", [None, 500, 503])
def test_a_request_that_a_server_has_begun_reaches_no_other(gate, ending):
    servers = [gate.server(name) for name in "abc"]
    gate.install()
    for server in servers:
        server.answer = lambda it: it.reply(ending, "") if ending else it.connection.shutdown(socket.SHUT_RDWR)
    assert gate.ask({"model": "m"})[0] == (ending or 502) and len(received(gate)) == 1


def test_a_server_that_has_died_or_drains_costs_no_request(gate):
    dead, draining, __ = (gate.server(name) for name in "abc")
    gate.install()
    dead.stop()
    assert gate.answering() == {"b", "c"}
    draining.health = 503
    wait_for(lambda: gate.answering() == {"c"})
    dead.start()
    wait_for(lambda: gate.answering() == {"a", "c"})


@pytest.mark.parametrize("is_announced", [True, False])
def test_requests_wait_for_a_models_only_server_also_across_reloads(gate, is_announced):
    server, other = gate.server("a"), gate.server("b", ["other"])
    gate.install()
    was_closed = threading.Event()

    def answer(handler):
        if handler.headers["X-Impatient"]:
            until_closed(handler, was_closed)
        handler.reply(200, "a")

    server.answer = answer
    if is_announced:
        gate.about(server).take_out()
    server.stop()
    with ThreadPoolExecutor(8) as pool, closing(gate.connect()) as impatient:
        asked = [pool.submit(gate.ask, {"model": "m", "n": number}) for number in range(8)]
        impatient.request(
            "POST", "/v1/completions", b'{"model": "m"}', {"Authorization": f"Bearer {KEY}", "X-Impatient": "1"}
        )
        time.sleep(0.3)
        gate.about(other).take_out(), gate.about(other).put_back()
        impatient.close()
        assert gate.ask({"model": "other"}) == (200, "b") and not any(each.done() for each in asked)
        server.start()
        if is_announced:
            time.sleep(0.3)
            assert not server.received  # it is not verified yet
            gate.about(server).put_back()
        assert [each.result() for each in asked] == [(200, "a")] * 8
    numbers = [json.loads(request.body).get("n") for request in server.received]
    assert sorted(number for number in numbers if number is not None) == list(range(8))
    assert None not in numbers or was_closed.wait(5)  # HAProxy 3.2 notices only now that this client has gone


def test_a_member_is_reached_by_its_name(gate):
    server = gate.server("a")
    gate.install(members={"a": Member(f"http://localhost:{server.port}")})
    assert gate.answering() == {"a"}


def test_the_wait_has_a_bound(gate):
    server = gate.server("a")
    gate.install(request_timeout=1)
    assert gate.ask(path="/health")[0] == 200
    gate.about(server).take_out()
    assert gate.ask({"model": "m"})[0] == gate.ask(path="/health")[0] == 503 and not server.received


def test_no_request_waits_once_every_server_of_its_model_is_out_to_stay(gate):
    first, second = gate.server("a"), gate.server("b")
    gate.install(request_timeout=3600)
    gate.about(first, stays_out=True).take_out()
    assert gate.install(request_timeout=3600).warnings == []
    gate.about(second).take_out()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gate.ask, {"model": "m"})
        time.sleep(0.3)
        assert not waiting.done()
        gate.about(second, stays_out=True).take_out()
        assert waiting.result()[0] == gate.ask({"model": "m"})[0] == 503
    gate.about(first).put_back()
    assert gate.answering() == {"a"}


def test_an_open_connection_follows_a_change(gate):
    first, __ = gate.server("a"), gate.server("b")
    gate.install()
    connections = [gate.connect() for __ in range(4)]
    assert {gate.ask({}, connection=each)[1] for each in connections} == {"a", "b"}
    gate.about(first).take_out()
    assert {gate.ask({}, connection=each)[1] for each in connections} == {"b"}
    for each in connections:
        each.close()


def test_a_renewed_certificate_a_new_member_and_a_new_setting_refuse_no_connection(gate, tmp_path):
    old, new = (certificates.issue(tmp_path / name) for name in ("old", "new"))
    gate.server("a")
    gate.install(certificate=pem(old))
    gate.context = ssl.create_default_context()
    gate.context.check_hostname, gate.context.verify_mode = False, ssl.CERT_NONE  # they are compared below
    with traffic(lambda: gate.ask({"model": "m"}), pause=0.005) as outcomes:
        gate.install(certificate=pem(new))
        gate.server("b")
        gate.install(certificate=pem(new))
        gate.install(certificate=pem(new), policy="random")
        wait_for(lambda: (200, "b") in outcomes, 10)
    assert set(outcomes) == {(200, "a"), (200, "b")}
    assert ssl.get_server_certificate(("127.0.0.1", gate.port)) == Path(new["ssl_certfile"]).read_text()
    with pytest.raises(FleetError, match="The router speaks TLS"):
        gate.install()


def test_a_server_with_tls_must_show_the_certificate_that_its_node_has(gate, tmp_path):
    server = gate.server("a", tls=certificates.issue(tmp_path / "old"))
    gate.install(request_timeout=1)
    assert gate.answering() == {"a"}
    server.stop()
    server.tls = certificates.issue(tmp_path / "new")
    server.start()
    assert gate.ask({})[0] >= 500
    gate.about(server).put_back()
    assert gate.answering() == {"a"}


@pytest.mark.parametrize("vouching", ["cert.pem", "authorities/ca-certificates.crt"])
def test_an_authority_is_taken_from_the_servers_chain_or_from_the_machine(gate, tmp_path, monkeypatch, vouching):
    root = certificates.issue(tmp_path)
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    subprocess.run(f"{new} -subj /CN=root -keyout ca.key -out ca.pem".split(), cwd=tmp_path, check=True)
    signed = "-CA ca.pem -CAkey ca.key -subj /CN=x -addext subjectAltName=DNS:*.example -keyout key.pem -out cert.pem"
    subprocess.run(f"{new} {signed}".split(), cwd=tmp_path, check=True)
    gate.server("a", tls=root)
    with pytest.raises(FleetError, match="append its authority's certificate"):
        gate.install(timeout=1)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "authorities"))
    (tmp_path / "authorities").mkdir()
    with open(tmp_path / vouching, "a") as chain:
        chain.write((tmp_path / "ca.pem").read_text())
    gate.install()
    assert gate.answering() == {"a"}


@pytest.mark.parametrize("policy", POLICIES)
def test_each_policy_spreads_requests_and_spares_a_server_that_is_out(gate, policy):
    def reached():
        return {gate.ask({"model": "m", "prompt": f"{number} words"})[1] for number in range(60)}

    first, *__ = (gate.server(name) for name in "abc")
    gate.install(policy=policy)
    gate.about(first).take_out()
    assert reached() == {"b", "c"}
    gate.about(first).put_back()
    assert reached() == {"a", "b", "c"}


@pytest.mark.parametrize("policy", ["cache_aware", "consistent_hash"])
def test_a_conversation_stays_on_its_server(gate, policy):
    def server_of(number, turns):
        first = [{"role": "system", "content": "Be brief."}, {"content": [{"text": f"Topic {number}"}], "role": "user"}]
        later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More."}] * turns
        return gate.ask({"messages": first + later, "model": "m"}, "/v1/chat/completions")[1]

    first, *__ = (gate.server(name) for name in "abc")
    gate.install(policy=policy)
    homes = [server_of(number, 0) for number in range(30)]
    assert set(homes) == {"a", "b", "c"} and homes == [server_of(number, 3) for number in range(30)]
    gate.about(first).take_out()
    assert all(server_of(number, 1) == home for number, home in enumerate(homes) if home != "a")
    assert len({gate.ask({"prompt": str(each)}, headers={"X-Session-Id": "1"})[1] for each in range(20)}) == 1


def test_a_rotation_is_followed_server_by_server_and_a_stopped_one_keeps_no_key_valid(gate):
    first, second, stopped = (gate.server(name) for name in "abc")
    gate.install()
    gate.about(stopped).take_out()
    first.keys = [KEY, "new"]
    assert not gate.about(first, first.keys).put_back().has_other_keys
    assert not gate.about(first, [KEY]).put_back().has_other_keys  # a restart, from a checkout that lacks the new one
    assert (gate.answering(), gate.answering(key="new")) == ({"a", "b"}, {"a"})
    second.keys = ["new"]
    assert gate.about(second, ["new"]).put_back().has_other_keys
    gate.about(second, ["new"]).keep_keys()
    assert (gate.answering(), gate.answering(key="new")) == ({401}, {"a", "b"})
    assert "refuses every key" in gate.about(stopped, ["new"]).put_back().warnings[0]
    assert (gate.answering(), gate.answering(key="new")) == ({401}, {"a", "b"})


def test_a_server_that_has_missed_two_rotations_is_still_known(gate):
    first, stale = gate.server("a"), gate.server("b")
    for key in (KEY, "second", "third"):
        first.keys = [key]
        gate.install([key])
    assert "refuses every key" in gate.about(stale, ["third"]).put_back().warnings[0]
    assert (gate.answering(), gate.answering(key="third")) == ({401}, {"a"})


def test_the_router_follows_its_only_server_back_to_the_key_before(gate):
    server = gate.server("a")
    gate.install()
    with pytest.raises(FleetError, match="refuse this run's vllm_api_key"):
        gate.install(["new"])
    server.keys = ["new"]
    gate.install(["new"])
    server.keys = [KEY]
    gate.about(server, ["new"]).put_back()
    assert (gate.answering(), gate.answering(key="new")) == ({"a"}, {401})


def test_a_server_that_returns_with_other_models_gets_their_requests(gate):
    first, __ = gate.server("a"), gate.server("b")
    gate.install()
    first.models = ["renamed"]
    gate.about(first).put_back()
    assert (gate.answering(), gate.answering({"model": "renamed"})) == ({"b"}, {"a"})


@pytest.mark.parametrize(
    ("described", "said"),
    [
        ("HA-Proxy version 2.2.9-2 2023/08/16\n+LUA +OPENSSL", "version 2.2.9-2, and the router needs HAProxy 2.4"),
        ("HAProxy version 3.0.1 2024/06/10\n-LUA +OPENSSL +PROMEX", "built without LUA"),
    ],
)
def test_a_haproxy_that_cannot_do_it_is_refused(tmp_path, described, said):
    (tmp_path / "haproxy").write_text(f"#!/bin/sh\necho '{described}'")
    (tmp_path / "haproxy").chmod(0o755)
    with pytest.raises(FleetError, match=said):
        haproxy.refuse_unfit(str(tmp_path / "haproxy"))


def test_a_stopped_servers_model_is_not_listed_once_the_others_have_left_it(gate):
    stopped, other = gate.server("a"), gate.server("b")
    gate.install()
    gate.about(stopped, stays_out=True).take_out()
    other.models = ["renamed"]
    gate.about(other).put_back()
    assert [card["id"] for card in gate.ask(path="/v1/models")[1]["data"]] == ["renamed"]
    assert (gate.answering({}, path="/tokenize"), gate.answering({"model": "m"})) == ({"b"}, {503})
