"""The address and the key by which a run's workers reach its scheduler."""

import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

from distributed import Security
from distributed.utils import get_ip_interface

from ...errors import import_extra

ROUTES = Path("/proc/net/route")


def address_for_other_nodes() -> str:
    """Return the address of this host's name. Debian puts that on loopback: then take that of the default route."""
    try:
        address = socket.gethostbyname(socket.gethostname())
    except socket.gaierror:
        address = "127.0.0.1"
    if not address.startswith("127.") or not ROUTES.exists():
        return address
    routes = [line.split() for line in ROUTES.read_text().splitlines()[1:]]
    # Without a default route, which has the mask 0, the widest network is most likely the cluster's.
    widest = min(routes, key=lambda route: int(route[7], 16).bit_count(), default=None)
    return get_ip_interface(widest[0]) if widest else address


def new_security() -> Security:
    """Return a new key and its certificate, for every role.

    The certificate of dask's `Security.temporary` starts now, so a node whose clock lags would refuse it.
    """
    import_extra("cryptography", "cluster")
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now, year = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), timedelta(days=365)
    name = x509.Name.from_rfc4514_string("CN=dask-internal")
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - year, now + year)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("dask-internal")]), critical=False)
    certificate = builder.sign(key, SHA256()).public_bytes(Encoding.PEM).decode()
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    files: dict[str, str] = {}
    for role in ("client", "scheduler", "worker"):
        files |= {f"tls_{role}_cert": certificate, f"tls_{role}_key": secret}
    return Security(require_encryption=True, tls_ca_file=certificate, **files)
