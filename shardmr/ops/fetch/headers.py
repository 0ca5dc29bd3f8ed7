"""The headers of `fetch`. Its URLs may lead anywhere, so credentials go to one origin only."""

import re
from collections.abc import Mapping
from typing import Any

from shardmr.common.errors import UsageError
from shardmr.storage.origins import is_by_origin, options_for, origin_of

_CREDENTIAL = re.compile(r"auth|cookie|token|key|secret|session|password", re.IGNORECASE)


def check_headers(headers: Any) -> None:
    is_nested = isinstance(headers, Mapping) and is_by_origin(headers)
    for own in headers.values() if is_nested else [headers]:
        if not isinstance(own, Mapping) or not all(
            isinstance(text, str) and text.isprintable() for pair in own.items() for text in pair
        ):
            raise UsageError(
                'headers takes one line of text for each name, as in {"User-Agent": "my-crawler"}, or such a dict for '
                'each origin, as in {"https://host": {"Authorization": "Bearer ..."}}.'
            )


class Headers:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self._is_by_origin = given, is_by_origin(given)
        self.credential = None if self._is_by_origin else next(filter(_CREDENTIAL.search, given), None)
        """The name of one that was given without its origin. All URLs must then have the same."""
        self._origins: dict[None, str] = {}

    def check(self, url: str) -> None:
        if self.credential and url.lower().startswith(("http://", "https://")):
            origin = origin_of(url, {})
            if (first := self._origins.setdefault(None, origin)) != origin:
                raise UsageError(
                    f'The header "{self.credential}" looks like a credential, and the URLs lead to both {first} and '
                    f'{origin}. Say where it may go: headers={{"{first}": {{"{self.credential}": ...}}}}.'
                )

    def of(self, url: str, first_url: str) -> Mapping[str, str]:
        """For a request, to which `first_url` may have redirected."""
        if self._is_by_origin:
            return options_for(url, self._given)
        if url == first_url or origin_of(url, {}) == origin_of(first_url, {}):
            return self._given
        return {name: value for name, value in self._given.items() if name.lower() in ("user-agent", "accept")}
