"""The ops that drop frames or bits from encoded images. No other op does that unasked."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from shardmr.common.arguments import checked_fields
from shardmr.common.errors import FieldError
from shardmr.formats import codecs
from shardmr.formats.kinds import Kind
from shardmr.transform import Transform, reading


@dataclass(frozen=True, repr=False)
class _Simplifying(Transform):
    _: KW_ONLY
    field: str | None = None

    def _seeded(self, sample: Any, seed: int) -> Any:
        if isinstance(sample, bytes):
            return self._simplified(sample)
        if not isinstance(sample, Mapping):
            raise FieldError(f"{self!r} needs a dict sample or an image's bytes. Put it before to_tuple.")
        named = [codecs.find_field(sample, names) for names in checked_fields([self.field])] if self.field else None
        changed = {}
        for name in named or filter(codecs.is_image, sample):
            with reading(sample, name, Kind.IMAGE) as value:
                if isinstance(value, bytes) and (simple := self._simplified(value)) is not value:
                    changed[name] = codecs.gzipped(simple) if name.endswith(".gz") else simple
                elif not isinstance(value, bytes):
                    raise FieldError(f"it is decoded already. Put {self!r} before decode and the other image ops.")
        return {**sample, **changed}

    def _simplified(self, data: bytes) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class FirstFrame(_Simplifying):
    """Keep only the first frame or page of each image that has several. Other images keep their bytes."""

    def _simplified(self, data: bytes) -> bytes:
        return codecs.images_module().first_frame(data)


@dataclass(frozen=True, repr=False)
class EightBits(_Simplifying):
    """Scale each image that has more than 8 bits a channel down to 8. Other images keep their bytes."""

    def _simplified(self, data: bytes) -> bytes:
        return codecs.images_module().with_eight_bits(data)
