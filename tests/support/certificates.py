"""Self-signed certificates."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.pack_files import write_files


def issue(folder):
    """Writes a new one, and returns the flags that name it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now, now + datetime.timedelta(days=1)
    )
    pem = serialization.Encoding.PEM
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_files(folder, {"cert.pem": certificate, "key.pem": private, "ca.pem": certificate})
    return {f"ssl_{flag}": f"{folder}/{file}.pem" for flag, file in _FILES.items()}


_FILES = {"certfile": "cert", "keyfile": "key", "ca_certs": "ca"}
