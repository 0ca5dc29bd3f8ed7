"""What the ops for text, audio and video share."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from shardmr.common.errors import FieldError
from shardmr.formats import codecs
from shardmr.formats.entries import Entries
from shardmr.formats.kinds import Kind, tag_of
from shardmr.formats.names import is_meta


@dataclass(frozen=True, repr=False)
class Transform:
    """A callable for `Dataset.map` that changes one field of a sample."""

    _is_random: ClassVar[bool] = False

    def __call__(self, sample: Any) -> Any:
        """Apply the op. Called by hand, a random op draws from Python's global generator."""
        return self._seeded(sample, random.getrandbits(64) if self._is_random else 0)

    def __repr__(self) -> str:
        given = (own for own in fields(self) if own.repr and getattr(self, own.name) != own.default)
        shown = (
            f"{f'{own.name}=' * bool(own.kw_only)}{getattr(self, own.name)!r}"
            for own in sorted(given, key=lambda own: own.kw_only is True)
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def _seeded(self, sample: Any, seed: int) -> Any:
        raise NotImplementedError


def media_field(sample: Any, field: str | None, kind: Kind) -> str:
    """The field that `field` names, or else the sample's one field of this kind."""
    if not isinstance(sample, Mapping):
        raise FieldError(f"The sample is a {type(sample).__name__}, not a dict. Put this op before to_tuple.")
    if field is not None:
        return codecs.find_field(sample, field)
    extensions = codecs.AUDIO_EXTENSIONS if kind is Kind.AUDIO else codecs.VIDEO_EXTENSIONS
    present = [name for name in sample if not is_meta(name)]
    found = [
        name
        for name in present
        if (tag.kind is kind if (tag := tag_of(sample[name])) else codecs.extension(name) in extensions)
    ]
    if len(found) != 1:
        raise FieldError(
            f"The sample has {'several' if found else 'no'} {kind.name.lower()} fields among {', '.join(present)}. "
            "Choose one with field=."
        )
    return found[0]


@contextmanager
def reading(sample: Mapping[str, Any], field: str, kind: Kind) -> Iterator[Any]:
    """A field's value, unzipped. Errors in the block get its name."""
    try:
        if isinstance(value := sample[field], Entries):
            raise FieldError("it is a list, as in a packed row. Put this op before pack_sequences.")
        yield codecs.gunzip(field, value) if isinstance(value, bytes) and field.endswith(".gz") else value
    except FieldError as error:
        raise FieldError(f'Field "{field}" does not work as {kind.name.lower()}: {error}') from None
