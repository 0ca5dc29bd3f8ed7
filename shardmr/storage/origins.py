"""Keeps credentials with the origin that they were given for.

An origin is where a URL's requests go: a scheme, a host and a port, or for a cloud store its service or its account.
`storage_options` are either one driver's options, or those of each origin, as in `{"https://host": {...}}`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardmr.common.errors import UsageError

StorageOptions = Mapping[str, Any]

_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "dav": "webdav", "davs": "webdavs"}
_USUAL_PORTS = {"http": ":80", "webdav": ":80", "https": ":443", "webdavs": ":443"}
_SENT_BY_SEVERAL_DRIVERS = {
    "token",
    "headers",
    "auth",
    "cookies",
    "params",
    "user",
    "username",
    "password",
    "sas_token",
}


def origin_of(url: str, options: StorageOptions) -> str:
    scheme, _, rest = url.partition("://")
    scheme = _ALIASES.get(scheme.lower(), scheme.lower())
    user, _, host = re.split("[/?#]", rest)[0].lower().rpartition("@")
    if scheme == "az":
        return f"az://{host.partition('.')[0] if user else options.get('account_name', '')}"
    if scheme in ("s3", "gs", "hf") or (scheme.startswith("webdav") and "base_url" in options):
        return f"{scheme}://"  # the options name the server, and the URL only a place on it
    return f"{scheme}://{host.removesuffix(_USUAL_PORTS.get(scheme, ''))}"


def is_by_origin(options: StorageOptions | None) -> bool:
    return bool(options) and all("://" in str(name) for name in options or ())


def options_for(url: str, options: StorageOptions | None) -> StorageOptions:
    if not (options and any("://" in str(name) for name in options)):
        return options or {}
    if not (is_by_origin(options) and all(isinstance(given, Mapping) for given in options.values())):
        raise UsageError(
            'storage_options are those of one driver, or else a dict for each origin, as in {"https://host": {...}, '
            '"s3://": {...}}. Do not mix the two.'
        )
    return next((given for name, given in options.items() if origin_of(name, given) == origin_of(url, given)), {})


def is_remote(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(r"(?!file:|local:|memory:)[\w+]+://", name))


def assigned(options: StorageOptions | None, names: Iterable[Any], others: Iterable[Any] = ()) -> StorageOptions | None:
    """Options that were given once for several locations, as those of each origin.

    Credentials that any server would be sent are for the one origin among `names`, or if there is none, among `others`.
    """
    if not options or is_by_origin(options):
        return options
    first, second = ({origin_of(url, options): url for url in filter(is_remote, urls)} for urls in (names, others))
    if _SENT_BY_SEVERAL_DRIVERS.isdisjoint(_names_in(options)):
        first |= second
    elif len(first := first or second) > 1:
        one, another, *_ = first
        raise UsageError(
            f"The storage options hold credentials, and could be meant for {one} or for {another}. Give each origin its "
            f'own, as in {{"{one}": {{...}}, "{another}": {{...}}}}.'
        )
    return dict.fromkeys(first.values(), options) if first else options


def _names_in(options: StorageOptions) -> Iterator[str]:
    for name, value in options.items():
        yield name
        yield from _names_in(value) if isinstance(value, Mapping) else ()
