"""Which proxy, if any, a download goes through."""

import urllib.request
from urllib.parse import urlsplit

from shardmr.common.errors import UsageError


def checked_proxy(proxy: object, name: str = "proxy=") -> str:
    """The error does not repeat it, since it may hold a password."""
    url = proxy if not isinstance(proxy, str) or "://" in proxy else f"http://{proxy}"
    try:
        parts = urlsplit(url) if isinstance(url, str) else None
        if parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl()
    except ValueError:
        pass
    raise UsageError(
        f'{name} must be an http or https URL, such as "http://proxy:3128". For no proxy, pass proxy=False.'
    )


class Proxies:
    def __init__(self, given: str | bool | None) -> None:
        """None stands for the variables of this process, and False for no proxy."""
        self._by_scheme = urllib.request.getproxies_environment() if given is None else {}
        if given:
            self._by_scheme["all"] = str(given)

    def of(self, scheme: str, host: str) -> str | None:
        """`host` is with its port."""
        name = scheme if scheme in self._by_scheme else "all"
        if name not in self._by_scheme or urllib.request.proxy_bypass_environment(host, self._by_scheme):  # type: ignore[attr-defined]
            return None
        return checked_proxy(self._by_scheme[name], f"The variable {name}_proxy")
