"""Reads an image's registry from the controller, which so needs no engine: what a tag stands for, and the layers."""

from __future__ import annotations

import http.client
import json
import re
import ssl
import urllib.request
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urlsplit

from ...module_utils._base import digests
from ...module_utils._base.errors import FleetError
from ...module_utils._runtime.pulling import Blob, Variant
from ...module_utils._store.blobs import copy_hashing

ASKING_SECONDS, DOWNLOAD_SECONDS = 10, 120  # of silence
LARGEST_DOCUMENT = 8 << 20
HUB = "docker.io"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_DIGEST = r"sha256:[0-9a-f]{64}"
_PARAMETER = r'(\w+)="([^"]*)"'
_NAME = re.compile(
    r"(?:(?P<host>localhost|(?=[^/]*[.:])(?:\w[\w.-]*|\[[0-9a-f:]+\])(?::\d+)?)/)?"
    rf"(?P<path>{_PART}(?:/{_PART})*)(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{_DIGEST}))?",
    re.ASCII,
)
_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.index.v1",
        "oci.image.manifest.v1",
        "docker.distribution.manifest.list.v2",
        "docker.distribution.manifest.v2",
    )
)


class NoAnswer(FleetError):
    """The registry cannot be reached from here, or shows no such image. A node may still have or get it."""


class Name(NamedTuple):
    host: str  # empty if only a node can have the image
    path: str
    version: str  # :TAG or @DIGEST

    def __str__(self) -> str:
        return f"{self.host}/{self.path}{self.version}"


def parse(image: str) -> Name:
    found = _NAME.fullmatch(image) if len(image) < 512 else None
    if found is None:
        shown = re.sub(r"[^/]*:[^/]*@(?!sha256:)", "", image)[:200]  # without a login
        raise FleetError(f"{shown!r} is no image's name. Write it like registry.example.com/team/vllm:1.0.")
    host, path = found["host"] or HUB * ("/" in found["path"]), found["path"]
    if host in (HUB, "index.docker.io"):
        host, path = HUB, path if "/" in path else f"library/{path}"
    version = f"@{found['digest']}" if found["digest"] else f":{found['tag'] or 'latest'}"
    return Name("" if host == "localhost" else host, path, version)


class Registry:
    """`login` is the user and the password, in Base64."""

    def __init__(self, name: Name, login: str | None) -> None:
        self.name, self.login, self._authorization = name, login, ""
        self.has_sent_login = False
        self._is_loopback = bool(re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", name.host))
        self._url = f"https://{'registry-1.docker.io' if name.host == HUB else name.host}/v2/{name.path}"

    def resolve(self) -> dict[str, Variant]:
        """By architecture."""
        try:
            digest, top = self._document("manifests", self.name.version[1:])
            if "manifests" not in top:
                return dict([self._variant(digest, top)])
            listed = [each for each in top["manifests"] if each.get("platform", {}).get("os") == "linux"]
            # Of several for one architecture, the first is the plainest.
            variants = dict(self._variant(*self._document("manifests", _checked(each))) for each in reversed(listed))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise NoAnswer(f"What {self.name.host} has as {self.name} is no image ({error!r}).") from error
        if not variants:
            raise FleetError(f"{self.name} has no image for Linux. Name another in vllm_runtime.")
        return variants

    def download(self, sha: str, path: Path) -> None:
        try:
            with self._get(f"blobs/sha256:{sha}", DOWNLOAD_SECONDS) as answer, path.open("wb") as target:
                found = copy_hashing(answer, target)
        except (OSError, http.client.HTTPException) as error:
            raise FleetError(f"The controller cannot download {self.name} to {path.parent}: {error}.") from error
        if found != sha:
            raise FleetError(f"{self.name.host} sent other content for the layer {sha[:12]} than it announced.")

    def _variant(self, digest: str, manifest: Any) -> tuple[str, Variant]:
        image_id = _checked(manifest["config"])
        settings = self._document("blobs", image_id)[1]
        described = zip([manifest["config"], *manifest["layers"]], ["", *settings["rootfs"]["diff_ids"]])
        blobs = [Blob(_checked(each)[7:], int(each["size"]), str(unpacked)) for each, unpacked in described]
        return str(settings["architecture"]), Variant(image_id, str(self.name._replace(version=f"@{digest}")), blobs)

    def _document(self, kind: str, version: str) -> tuple[str, Any]:
        """With its digest."""
        try:
            with self._get(f"{kind}/{version}", ASKING_SECONDS) as answer:
                content = answer.read(LARGEST_DOCUMENT)
        except (OSError, http.client.HTTPException) as error:
            why = error.reason if type(error) is URLError else error
            raise NoAnswer(f"The controller cannot get {self.name} from its registry ({why}).") from error
        digest = f"sha256:{digests.of_bytes(content)}"
        if ":" in version and digest != version:
            raise FleetError(f"{self.name.host} sent other content than {version}. Nothing was stopped. Run again.")
        return digest, json.loads(content)

    def _get(self, path: str, timeout: float) -> Any:
        try:
            return self._open(f"{self._url}/{path}", self._authorization, timeout)
        except HTTPError as error:
            if error.code != 401:
                raise
            return self._logged_in(path, timeout, error.headers.get("WWW-Authenticate", ""))
        except URLError as error:
            # As for Docker, a registry on this machine needs no TLS.
            if not (self._is_loopback and isinstance(error.reason, ssl.SSLError) and self._url.startswith("https")):
                raise
        self._url = self._url.replace("https", "http", 1)
        return self._get(path, timeout)

    def _logged_in(self, path: str, timeout: float, challenge: str) -> Any:
        """A public image is read without the login, which may be meant for another registry."""
        wants_token, parameters = challenge.lower().startswith("bearer"), dict(re.findall(_PARAMETER, challenge))
        if wants_token and self.login and not self.has_sent_login:
            with suppress(HTTPError):
                self._authorization = f"Bearer {self._token(parameters, '')}"
                return self._open(f"{self._url}/{path}", self._authorization, timeout)
        basic, self.has_sent_login = f"Basic {self.login}" if self.login else "", bool(self.login)
        try:
            if not wants_token:
                self._authorization = basic
                return self._open(f"{self._url}/{path}", basic, timeout)
            self._authorization = f"Bearer {self._token(parameters, basic)}"
        except HTTPError as error:
            if self.login and error.code in (401, 403):
                raise FleetError(
                    f"{self.name.host} refused the login for {self.name}, and nothing was stopped. "
                    "Correct vllm_registry_login."
                ) from error
            raise
        return self._open(f"{self._url}/{path}", self._authorization, timeout)

    def _token(self, challenge: dict[str, str], basic: str) -> str:
        realm = challenge.get("realm", "")
        if urlsplit(realm).scheme not in ("https", urlsplit(self._url).scheme):
            raise NoAnswer(f"{self.name.host} asks for a login without TLS, which the controller does not send.")
        query = urlencode({"service": challenge.get("service", ""), "scope": f"repository:{self.name.path}:pull"})
        with self._open(f"{realm}{'&' if '?' in realm else '?'}{query}", basic, ASKING_SECONDS) as answer:
            granted = json.loads(answer.read(LARGEST_DOCUMENT))
        return str(granted.get("token") or granted["access_token"])

    def _open(self, url: str, authorization: str, timeout: float) -> Any:
        request = urllib.request.Request(url, headers={"Accept": _MANIFESTS})
        if authorization:  # which must not follow a redirect, to where the layers are stored
            request.add_unredirected_header("Authorization", authorization)
        return self._opener.open(request, timeout=timeout)

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        proxies = urllib.request.ProxyHandler({} if self._is_loopback else None)
        return urllib.request.build_opener(proxies, urllib.request.HTTPSHandler(context=ssl.create_default_context()))


def _checked(descriptor: Any) -> str:
    """Its digest, which becomes a file's name."""
    if not re.fullmatch(_DIGEST, descriptor["digest"]):
        raise ValueError("a digest is no SHA-256")
    return str(descriptor["digest"])
