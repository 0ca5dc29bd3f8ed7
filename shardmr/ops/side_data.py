"""A `join` as ops on single samples, which look each one's partner up. The samples stay where they are."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from shardmr.ops.base import Op, OpKind
from shardmr.ops.exchange_ops import Join
from shardmr.ops.sightings import KEY_ADVICE, PARTNER, tally

_FEWEST_TRIES, _MOST_TRIES = 16, 1000


class Partners(Protocol):
    """The other side of a join, by key."""

    def __len__(self) -> int: ...

    def find(self, key: Any) -> Mapping[str, Any] | None:
        """The fields that have this value of `Join.key_of`. Any thread may call it."""


class _WithPartners(Op, id="WithPartners"):
    order: Join
    partners: Partners

    label = "{order}"

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return callable(self.order.key)

    def _finder(self) -> Callable[[Any], Mapping[str, Any] | None]:
        find, key_of = self.partners.find, self.order.key_of
        enough, misses = min(max(len(self.partners), _FEWEST_TRIES), _MOST_TRIES), 0

        def partner_of(sample: Any) -> Mapping[str, Any] | None:
            nonlocal misses
            found = find(key_of(sample, 0))
            if misses < enough:
                misses = misses + 1 if found is None else enough + 1
                if misses == enough and self.order.how != "anti":
                    logging.getLogger("shardmr").warning(
                        "The join has matched none of its first %d samples. %s", misses, KEY_ADVICE
                    )
            return found

        return partner_of


class HasPartner(_WithPartners, id="HasPartner"):
    """For an anti join, it keeps the others."""

    kind = OpKind.FILTER

    @property
    def sought(self) -> tuple[str, ...]:  # type: ignore[override]
        return (f"{PARTNER}{self.order}",) * (self.order.how == "inner")

    def sightings(self, sample: Any) -> list[tuple[str, int]]:
        return [tally(self.sought[0], self.partners.find(self.order.key_of(sample, 0)) is not None)]

    def function(self) -> Callable[..., Any]:
        partner_of, is_anti = self._finder(), self.order.how == "anti"
        return lambda sample: (partner_of(sample) is None) == is_anti


class AddPartner(_WithPartners, id="AddPartner"):
    def function(self) -> Callable[..., Any]:
        partner_of, joined = self._finder(), self.order.joined
        return lambda sample: sample if (other := partner_of(sample)) is None else joined(sample, other)
