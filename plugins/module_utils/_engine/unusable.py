"""Flags that vLLM's parser accepts, and with which a deploy cannot work."""

from __future__ import annotations

import re
from typing import Any, Iterator, Mapping

from . import loaders

_NO_PATHS = ("served-model-name", "root-path")
_ALWAYS_A_PATH = re.compile(r"ssl-(certfile|keyfile|ca-certs)|.*[-_](file|dir|path)")
_PATH_OR_HUB_NAME = re.compile(
    r"model|tokenizer|hf-config-path|generation-config|speculative-model|lora-modules"
    r"|(.*[-_])?(name[-_]or|model|tokenizer|lora|adapter)[-_]path"
)
_NO_FILE = re.compile(r"(.*[-_])?(module|class|cls|import|url|api|key)[-_]path")
# Their keys are the model's own, which looks for a file in its folder or on a hub.
_FOR_THE_MODEL = ("hf-overrides", "mm-processor-kwargs", "default-chat-template-kwargs")


def unreachable(flags: Mapping[str, Any]) -> Iterator[str]:
    """Why the server would never answer our HTTP requests at its port."""
    if flags.get("uds"):
        yield "uds makes the server listen on a socket file, and not on vllm_port, where it is verified. Take it out."
    if flags.get("grpc"):
        yield "grpc makes the server speak gRPC, and it is verified over HTTP. Take it out."
    if flags.get("headless") or str(flags.get("api-server-count")) == "0":
        name = "headless" if flags.get("headless") else "api-server-count: 0"
        yield f"{name} leaves the server without an API to verify. For a server over several hosts, set vllm_replica."
    if flags.get("ssl-certfile") and str(flags.get("ssl-cert-reqs")) == "2":
        yield (
            "ssl-cert-reqs: 2 makes the server demand a certificate of each client, and the checks have none. "
            "Take it out, and use vllm_api_key or a proxy that asks for certificates."
        )


def relative_paths(model: str | None, flags: Mapping[str, Any]) -> Iterator[str]:
    """The server's working folder is emptied at each start, and no shell expands a ~."""
    for flag, value in {**flags, "model": model}.items():
        for key, text in _texts(flag, value) if flag not in _NO_PATHS else ():
            if _is_relative("" if flag in _FOR_THE_MODEL else key, text):
                yield (
                    f"{'vllm_model' if flag == 'model' else flag} names {text}, which depends on the working folder. "
                    "Write the whole path, starting with /."
                )


def _texts(key: str, value: object) -> Iterator[tuple[str, str]]:
    """Each text within a flag's value, under the innermost name that it has."""
    if isinstance(value, list):
        for item in value:
            yield from _texts(key, item)
    elif inner := loaders.mapping(value):
        for name, item in inner.items():
            if key != "lora-modules" or name == "path":
                yield from _texts(key if key == "lora-modules" else str(name), item)
    elif isinstance(value, str):
        yield key, value.split("=", 1)[-1] if key in ("lora-modules", "prompt-adapters") else value


def _is_relative(key: str, text: str) -> bool:
    if text in ("", "None") or text.startswith("/") or "://" in text or set(text) & set("{}\n"):
        return False
    if re.match(r"(\.\.?|~\w*)/", text):
        return True
    if _PATH_OR_HUB_NAME.fullmatch(key):  # a hub's names have one slash, or two before a GGUF file
        return text in (".", "..") or text.split(" ")[0].count("/") > 1 + text.endswith(".gguf")
    if _ALWAYS_A_PATH.fullmatch(key):
        return not _NO_FILE.fullmatch(key)
    return (key == "chat-template" or key.endswith("-plugin")) and ("/" in text or text.endswith(".py"))
