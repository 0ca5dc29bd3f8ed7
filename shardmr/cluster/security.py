"""Makes a Dask cluster admit its owner alone: TLS with one private key, and a token for its dashboard.

A key file holds a private key and a certificate that it signed itself. Every process of the cluster shows that
certificate, and trusts no other. The local cluster has a throw-away key, and any other has the user's lasting one.
Dask runs `dask_setup` when this module is the `preload` of a scheduler.
"""

import datetime
import functools
import glob
import os
import socket
import tempfile
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from shardmr.cluster import dask_internals
from shardmr.common import cleanup
from shardmr.common.access import PageGuard
from shardmr.common.errors import UsageError

KEY_VARIABLE = "SHARDMR_KEY"
_ROLES = ("client", "scheduler", "worker")


def write_key(path: str) -> None:
    """Make a key file that only its owner can read. If one appears meanwhile, that one stays."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "shardmr")])
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)  # so that no host's clock matters
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *dates)
    with tempfile.NamedTemporaryFile(dir=os.path.dirname(path)) as file:
        file.write(builder.sign(key, hashes.SHA256()).public_bytes(pem))
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.flush()
        with suppress(FileExistsError):
            os.link(file.name, path)


def _lasting_key_path() -> str:
    usual = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/shardmr/key.pem"
    return os.path.abspath(os.path.expanduser(os.environ.get(KEY_VARIABLE) or usual))


def lasting_key() -> str:
    """The path of the user's key, which is made on first use."""
    path = _lasting_key_path()
    try:
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            write_key(path)
        is_open = os.stat(path).st_mode & 0o007
    except OSError as error:
        raise UsageError(
            f"Cannot make the key {path}: {error.strerror}. Name another file in {KEY_VARIABLE}."
        ) from None
    if is_open:
        raise UsageError(
            f"Any user can read the key {path}, and with it run code on your clusters. Run chmod 600 on it."
        )
    return path


def dask_settings(key: str) -> dict[str, Any]:
    """Dask's settings for a private cluster, for all of its processes."""
    return {
        "distributed.comm.require-encryption": True,
        "distributed.comm.default-scheme": "tls",
        "distributed.comm.tls.ca-file": key,
        **{f"distributed.comm.tls.{role}.{part}": key for role in _ROLES for part in ("cert", "key")},
        "distributed.scheduler.preload": [__name__],
    }


def security_of(key: str) -> Any:
    from distributed import Security

    files = {f"tls_{role}_{part}": key for role in _ROLES for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=key, **files)


def security_for(address: str) -> Any:
    """How to be admitted at an address: with the key of this user's local cluster, Dask's settings, or the lasting key."""
    import dask.config
    from distributed import Security

    if address.startswith("tls://"):
        if address.startswith("tls://127.0.0.1:") and (key := _own_file(f"key-{address.rpartition(':')[2]}")):
            return security_of(key)
        if not dask.config.get("distributed.comm.tls.ca-file"):
            if not os.path.exists(_lasting_key_path()):
                raise ValueError(f"TLS needs certificates, or the cluster's key in {_lasting_key_path()}")
            return security_of(_lasting_key_path())
    return Security()


def share_key(key: str, scheduler: Any) -> None:
    """Let this user's other processes find a throw-away key, which lies in a temporary folder of ours."""
    os.link(key, f"{os.path.dirname(key)}/key-{scheduler.port}")


async def dask_setup(scheduler: Any) -> None:
    if not dask_internals.token_of(scheduler):
        guard_dashboard(scheduler, cleanup.temporary_folder())
    await dask_internals.close_pages_of_all_workers(scheduler)


def guard_dashboard(scheduler: Any, folder: str) -> None:
    """Have every page ask for a token, which is noted in a temporary `folder` of ours."""
    import dask.config

    proxy = urlsplit(dask.config.get("distributed.dashboard.link").replace("{scheme}", "http").replace(":{port}", ""))
    hosts = [proxy.hostname or ""]
    if dask_internals.dashboard_address(scheduler)[0] != "127.0.0.1":
        hosts += [socket.getfqdn(), *_own_hosts()]
    guard = PageGuard(filter(None, hosts))
    dask_internals.guard_pages(scheduler, guard)
    dask_internals.add_request_handler(scheduler, "shardmr_token", lambda: guard.token)
    with open(f"{folder}/token-{dask_internals.dashboard_address(scheduler)[1]}", "w") as file:
        file.write(guard.token)


def without_token(link: str | None) -> str | None:
    """For a job's files, which others may read."""
    return link and link.partition("?token=")[0]


def with_token(link: str | None) -> str | None:
    """The link from a job's files. It gets its token back if this user runs that dashboard on this host."""
    with suppress(OSError, ValueError):
        if link and (path := _own_file(f"token-{urlsplit(link).port}")):
            with open(path) as file:
                if urlsplit(link).hostname in _own_hosts():
                    return f"{link}?token={file.read()}"
    return link


@functools.cache
def _own_hosts() -> set[str]:
    import psutil

    addresses = {found.address for listed in psutil.net_if_addrs().values() for found in listed}
    return {"localhost", socket.gethostname().lower(), *addresses}


def _own_file(name: str) -> str | None:
    """A file of that name in a temporary folder of one of this user's running processes."""
    for path in glob.glob(f"{glob.escape(tempfile.gettempdir())}/shardmr-*/{glob.escape(name)}"):
        folder = os.path.dirname(path)
        with suppress(OSError):
            if os.lstat(folder).st_uid == os.getuid() and not cleanup.is_abandoned(os.path.basename(folder)):
                return path
    return None
