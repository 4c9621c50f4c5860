"""The stand-in's server. GET /debug shows how it was started, and POST /debug/busy makes it slow, or stuck."""

import argparse
import hashlib
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import vllm
from vllm import FAULTS, ranks, toy

PROSE = "it carries food to every cell , keeps the body cool and takes waste away while we sleep or work".split()  # noqa: SIM905
KEY = os.environ.get("VLLM_API_KEY")
KEYS = None  # the guard's, which it would check around uvicorn
with suppress(ImportError, KeyError):
    from fleetops_vllm_guard import Keys

    KEYS = None if "no_guard" in FAULTS else Keys([], os.environ["FLEETOPS_VLLM_RUN_DIR"])
running = set()
busy = {"seconds": 0, "stuck": 0, "tokens": 0}


def tokens(request):
    count = request.get("max_tokens", 16)
    if "nonsense" in FAULTS:
        return ["!"] * count
    words = [vllm.CAPITAL] * ("France" in json.dumps(request)) + PROSE * (count // len(PROSE) + 1)
    return [" " + word for word in words[:count]]


def as_tokens(prompt):
    return isinstance(prompt, list) and isinstance(prompt[0], int)


def length(request):
    given = request.get("prompt") or str(request["messages"])
    prompts = given if isinstance(given, list) else [given]
    return max(len(str(each).split()) for each in prompts) + request.get("max_tokens", 16)


def shaped(request, pieces):
    """The pieces of an answer, and why it ends."""
    if request.get("tools") and "loses_calls" not in FAULTS:
        return ['{"city": "Paris"}'], "tool_calls"
    if request.get("response_format") and "ignores_schema" not in FAULTS:
        return ['{"city": "Paris"}'], "stop"
    for stop in [] if "ignores_stop" in FAULTS else request.get("stop") or []:
        if stop in "".join(pieces):
            return ["".join(pieces).partition(stop)[0]], "stop"
    if "messages" in request and len(pieces) > 8 and not request.get("ignore_eos") and "rambles" not in FAULTS:
        return pieces[:8], "stop"
    return pieces, "length"


def message(pieces, ending, key):
    call = {"index": 0, "function": {"name": "get_weather", "arguments": "".join(pieces)}}
    return {key: {"tool_calls": [call]} if ending == "tool_calls" else {"content": "".join(pieces)}}


def embed(text):
    return [
        1 + FAULTS.get("drift", 0),
        *(int("nonsense" not in FAULTS and bool(re.search(topic, text))) for topic in ("cat|kitten", "France")),
    ]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_one_request(self):
        """After a GET the client closes first, so no connection lingers on our port after a stop."""
        super().handle_one_request()
        self.close_connection = not self.raw_requestline or (self.close_connection and self.command == "POST")

    def event(self, data):
        line = f"data: {data}\n\n".encode() if data else b""
        self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    def log_message(self, *args):
        pass

    def reply(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def refused(self):
        given = self.headers.get("Authorization", "")
        is_admitted = KEYS.admit(given.encode()) if KEYS else not KEY or given == f"Bearer {KEY}"
        if self.path.startswith("/v1") and "no_auth" not in FAULTS and not is_admitted:
            self.reply(401, {"error": "Unauthorized"})
            return True
        return False

    def do_GET(self):
        time.sleep(busy["seconds"] * (self.path == "/health"))
        if not self.refused():
            pages = {
                "/health": "",
                "/v1/models": {
                    "data": [{"id": "fake", "root": args.model, "max_model_len": args.max_model_len or 2048}]
                },
                "/metrics": f"vllm:generation_tokens_total {busy['tokens']}\n"
                f'vllm:num_requests_running{{model_name="fake"}} {len(running)}\n',
                "/debug": {"argv": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid(), "worker": worker.pid},
            }
            if "open_route" in FAULTS:
                pages["/openapi.json"] = {"paths": {"/v1/completions": {"post": {}}, "/my/completions": {"post": {}}}}
            self.reply(200 if self.path in pages else 404, pages.get(self.path, ""))

    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if self.refused():
            return
        if "log_requests" in FAULTS:
            os.write(1, f"REQUEST {hashlib.sha256(self.path.encode() + data).hexdigest()}\n".encode())
            self.path = self.path.partition("?")[0]
        request = json.loads(data)
        self.prompt = toy.split(str(request.get("prompt", request.get("input", ""))))
        if self.path == "/debug/busy":
            busy.update(request)
            self.reply(200, "")
            return
        texts = request.get("prompt") or request.get("input") or request.get("documents")
        if "one_prefill" in FAULTS and isinstance(texts, list) and len(texts) > 1 and not as_tokens(texts):
            os._exit(0)
        if self.path == "/v1/embeddings" and "embeds" in FAULTS:
            time.sleep(FAULTS.get("slow", 0))
            texts = request["input"] if isinstance(request.get("input"), list) else [request.get("input", "")]
            data = [{"index": at, "embedding": embed(str(text))} for at, text in enumerate(texts)]
            self.reply(200, {"data": data, "usage": {"prompt_tokens": len(self.prompt)}})
            return
        if self.path == "/v1/rerank" and "reranks" in FAULTS:
            scores = [embed(text)[2] for text in request["documents"]]
            results = [{"index": index, "relevance_score": score} for index, score in enumerate(scores)]
            self.reply(200, {"results": sorted(results, key=lambda result: -result["relevance_score"])})
            return
        if not self.path.endswith("/completions") or FAULTS.keys() & {"embeds", "reranks"}:
            self.reply(404, {"detail": "Not Found"})
            return
        if "die_on_request" in FAULTS or ("die_on_n" in FAULTS and request.get("n", 1) > 1):
            print("CRITICAL AsyncLLMEngine is already dead, terminating server process")
            os._exit(0)
        if "hang" in FAULTS:
            threading.Event().wait(600)
        if "fallback" in FAULTS:
            print("ERROR Error in calling custom op topk_softmax")
        if "keeps_its_length" in FAULTS and length(request) > (args.max_model_len or 2048):
            self.reply(400, {"error": f"This model's maximum context length is {args.max_model_len} tokens."})
            return
        if "no_chat" in FAULTS and "messages" in request:
            self.reply(400, {"error": "the template cannot be used"})
            return
        if "no_logprobs" in FAULTS and request.get("logprobs"):
            self.reply(int(FAULTS["no_logprobs"]), {"error": "no log-probabilities"})
            return
        if "thinks" in FAULTS and request.get("logprobs"):
            try:
                self.reply(200, toy.answer(request))
            except RuntimeError:
                os._exit(0)
            return
        if "uncounted" not in FAULTS:
            running.add(self)
        try:
            while busy["stuck"]:
                time.sleep(0.05)
            if sum(len(each.prompt) for each in list(running)) > FAULTS.get("memory", 1e9):
                print("ERROR CUDA out of memory")
                self.reply(500, {"error": "out of memory"})
                return
            self.complete(request, tokens(request))
        finally:
            running.discard(self)

    def complete(self, request, pieces):
        pause, is_chat = request.get("seconds_per_token", FAULTS.get("slow", 0.001)), "messages" in request
        pieces, ending = shaped(request, pieces)
        read = len(request["prompt"]) if as_tokens(request.get("prompt")) else len(self.prompt)
        read += len(toy.split(str(request.get("messages", ""))))
        usage = {"prompt_tokens": read, "completion_tokens": len(pieces) + ("miscounts" in FAULTS)}
        usage["total_tokens"] = sum(usage.values())
        if not request.get("stream"):
            time.sleep(pause * len(pieces))
            said = message(pieces, ending, "message") if is_chat else {"text": "".join(pieces)}
            choices = [{"index": index, **said, "finish_reason": ending} for index in range(request.get("n", 1))]
            self.reply(200, {"choices": choices, "usage": usage})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for number, piece in enumerate(pieces, 1):
            time.sleep(pause)
            busy["tokens"] += 1
            piece = piece.strip() if is_chat and "stream_loses_spaces" in FAULTS else piece
            said = message([piece], ending, "delta") if is_chat else {"text": piece}
            choice = {"index": 0, **said, "finish_reason": ending if number == len(pieces) else None}
            self.event(json.dumps({"choices": [choice]}))
        self.event(json.dumps({"choices": [], "usage": usage}))
        if "no_done" not in FAULTS:
            self.event("[DONE]")
        self.event(None)


def fill_disk():
    """Only ever a small file system that a test has mounted."""
    assert shutil.disk_usage(".").total <= 512 << 20
    with suppress(OSError), open("filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    print("ERROR No space left on device\n" * 100_000)


def start_worker():
    code, env = "import signal, time, vllm; ", dict(os.environ)
    if "stubborn_worker" in FAULTS:
        code += "signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    if "foreign_worker" in FAULTS:
        code = f"import sys; sys.path.insert(0, {env['FAKE_FOREIGN_SITE']!r}); {code}"
    code += "print(flush=True); time.sleep(1800)"
    started = subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session="stubborn_worker" in FAULTS
    )
    started.stdout.readline()
    return started


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag in (
        "--model",
        "--host",
        "--served-model-name",
        "--chat-template",
        "--rope-scaling",
        "--dtype",
        "--device",
        "--kv-cache-dtype",
        "--reasoning-parser",
    ):
        parser.add_argument(flag)
    for flag in ("--port", "--max-model-len", "--max-num-seqs", "--tensor-parallel-size"):
        parser.add_argument(flag, type=int)
    for flag in ("--pipeline-parallel-size", "--nnodes", "--node-rank", "--master-port"):
        parser.add_argument(flag, type=int)
    for flag in ("--master-addr", "--ssl-certfile", "--ssl-keyfile"):
        parser.add_argument(flag)
    parser.add_argument("--headless", action="store_true")
    parser.add_argument("--lora-modules", nargs="+")
    parser.add_argument("--enforce-eager", action="store_true")
    parser.add_argument("--enable-auto-tool-choice", action="store_true")
    args = parser.parse_args()
    print("INFO loading the model", f"with the key {KEY}" if "log_key" in FAULTS else "")
    for name, value in os.environ.items():
        if name.startswith("SECRET_") and "log_secrets" in FAULTS:
            print(f"{name} {value}\n{name} {value!r}\n{name} {json.dumps(value)}\n{name} {value.encode()}")
    print(("INFO " + "x" * 122 + "\n") * int(FAULTS.get("flood", 0) * 8192), end="")
    if "fill_disk" in FAULTS:
        fill_disk()
    time.sleep(FAULTS.get("slow_start", 0))
    if "crash" in FAULTS:
        sys.exit("RuntimeError: the weights do not fit")
    worker = start_worker()
    second = socket.create_server((args.host, 0)) if "second_port" in FAULTS else None
    if "log_text" in FAULTS:
        print("ERROR", os.environ["FAKE_LOG"])
    if args.headless:
        sys.exit(ranks.work(args))
    door = args.nnodes and ranks.gather(args)
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.2" if "ignore_host" in FAULTS else args.host, args.port), Handler)
    if args.ssl_certfile:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.serve_forever()
