"""Gets the bytes that an `image_url` stands for. No file is opened, and no host asked unless the operator names it."""

from __future__ import annotations

import asyncio
import base64
import os

import aiohttp
from yarl import URL

OPTION = "FLEETOPS_QWEN3_5_IMAGE_HOSTS"
MAX_BYTES = 32 * 2**20
SECONDS = 10

_SEND_DATA = "Send the image itself, as data:image/png;base64,..."
_TOO_LARGE = f"is larger than {MAX_BYTES // 2**20} MiB. Send a smaller file."


class BadImage(ValueError):
    """Its text continues a sentence that starts with the image's place in the request."""


def allowed_origins() -> set[tuple[str, str | None, int | None]]:
    origins = set()
    for entry in os.environ.get(OPTION, "").replace(",", " ").split():
        url = _web_address(entry)
        if url is None or url.path_qs != "/" or url.user or "*" in entry:
            raise ValueError(
                f"{OPTION} has {entry!r}; expected addresses such as https://images.example.com or "
                "http://store:9000, with no path or wildcard. Correct it in vllm_env."
            )
        origins.add(_origin(url))
    return origins


async def read(address: str) -> bytes:
    if address[:5].lower() == "data:":
        return _embedded(address)
    url = _web_address(address)
    if url is None:
        raise BadImage(f"is neither a data URL nor an HTTP one, and this server opens no files. {_SEND_DATA}")
    if _origin(url) not in allowed_origins():
        raise BadImage(f"is at {url.origin()}, which the operator has not allowed in {OPTION}. {_SEND_DATA}")
    try:
        return await _download(url)
    except asyncio.TimeoutError:
        raise BadImage(f"did not arrive from {url.origin()} within {SECONDS} seconds. {_SEND_DATA}") from None
    except aiohttp.ClientError as error:
        raise BadImage(f"could not be fetched from {url.origin()} ({type(error).__name__}). {_SEND_DATA}") from None


def _web_address(text: str) -> URL | None:
    try:
        url = URL(text)
        return url if url.scheme in ("http", "https") and url.host and url.port else None
    except ValueError:
        return None


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port


def _embedded(address: str) -> bytes:
    header, __, payload = address.partition(",")
    if not header.lower().endswith(";base64"):
        raise BadImage(f"is a data URL without base64. {_SEND_DATA}")
    try:
        data = base64.b64decode("".join(payload.split()), validate=True)  # else it drops what it does not know
    except ValueError:
        raise BadImage("is not valid base64. Encode the file again.") from None
    if len(data) > MAX_BYTES:
        raise BadImage(_TOO_LARGE)
    return data


async def _download(url: URL) -> bytes:
    """A redirect could lead anywhere, and a compressed answer could grow without bound, so neither is followed up."""
    timeout, headers = aiohttp.ClientTimeout(total=SECONDS), {"Accept-Encoding": "identity"}
    session = aiohttp.ClientSession(timeout=timeout, headers=headers, auto_decompress=False)
    async with session, session.get(url, allow_redirects=False) as response:
        if response.status != 200:
            raise BadImage(f"got status {response.status} from {url.origin()}. Give a URL that answers with the file.")
        data = bytearray()
        async for piece in response.content.iter_any():
            data += piece
            if len(data) > MAX_BYTES:
                raise BadImage(_TOO_LARGE)
        return bytes(data)
