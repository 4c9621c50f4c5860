"""Reads certificates on the controller, since a node's Python cannot."""

from __future__ import annotations

import datetime
import re

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import NameOID

from ...module_utils._base.errors import FleetError
from ...module_utils._router.roster import CERTIFICATE, Trust


def _read(text: str, where: str) -> list[x509.Certificate]:
    try:
        first, *others = (x509.load_pem_x509_certificate(each.encode()) for each in re.findall(CERTIFICATE, text))
    except ValueError:
        raise FleetError(f"{where} holds no readable certificate. Give one in PEM form.") from None
    return [first, *others]


def _pem(certificates: list[x509.Certificate]) -> str:
    return "".join(each.public_bytes(Encoding.PEM).decode() for each in certificates)


def _time(certificate: x509.Certificate, name: str) -> datetime.datetime:
    """cryptography 42 has renamed them."""
    found: datetime.datetime = getattr(certificate, f"{name}_utc", None) or getattr(certificate, name)
    return found.replace(tzinfo=datetime.timezone.utc)


def with_key(certificates: str, private_key: bytes) -> str:
    """The one text from which HAProxy serves them."""
    chain = _read(certificates, "vllm_router_certificate")
    try:
        key = serialization.load_pem_private_key(private_key, None)
    except (TypeError, ValueError):
        raise FleetError(
            "vllm_router_private_key holds no readable key. Give one as PEM, without a passphrase."
        ) from None
    public = (
        each.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo) for each in (chain[0], key)
    )
    if len(set(public)) > 1:
        raise FleetError(
            "vllm_router_private_key is not the key of the first certificate in vllm_router_certificate. Give the "
            "pair that belongs together, with the router's own certificate before its chain."
        )
    begins, ends = _time(chain[0], "not_valid_before"), _time(chain[0], "not_valid_after")
    if not begins <= datetime.datetime.now(datetime.timezone.utc) <= ends:
        raise FleetError(
            f"vllm_router_certificate is valid from {begins:%F %R} to {ends:%F %R} UTC, so clients would refuse it. "
            "Give one that is valid now."
        )
    return _pem(chain) + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def trust(certificates: str, host: str) -> Trust:
    """From a server's own certificate, followed by those of its chain and its ssl_ca_certs."""
    found = _read(certificates, f"The ssl_certfile of {host}")
    own, issuers = found[0], {found[0].issuer}
    for __ in found:
        issuers |= {each.issuer for each in found if each.subject in issuers}
    roots = [each for each in found if each.subject == each.issuer and each.subject in issuers]
    alternatives = [each.value for each in own.extensions if isinstance(each.value, x509.SubjectAlternativeName)]
    names = [name for each in alternatives for name in each.get_values_for_type(x509.DNSName)]
    names += [str(each.value) for each in own.subject.get_attributes_for_oid(NameOID.COMMON_NAME)]
    if not (names or own in roots):
        raise FleetError(
            f"The certificate of {host} has no DNS name or common name, so the router could not tell it from another "
            "of its authority. Give it one."
        )
    return Trust(_pem([own]), next(iter(names), ""), _pem(roots))
