"""Cuts the stretch that a manifest's `offset` and `duration` name out of a recording, as NeMo reads them."""

import io
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from shardmr.common.errors import FieldError, TableError
from shardmr.formats import codecs

if TYPE_CHECKING:
    from shardmr.formats.codecs.recordings import Recording

COLUMNS = ("offset", "duration")
_NEMO_PATH = "audio_filepath"
_ROUNDING_SECONDS, _OVERRUN_SECONDS = 0.1, 0.5
_WAY_OUT = "If the files are cut already, or those columns mean something else, pass segments=False."


def is_audio(field: str) -> bool:
    return codecs.extension(field) in codecs.AUDIO_EXTENSIONS


class Segments:
    """Keeps the last recording open, since its rows mostly follow each other. Call `close` at the end."""

    def __init__(self) -> None:
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._last: tuple[Any, bytes, Recording] | None = None

    def close(self) -> None:
        self._last = None
        self._stack.close()

    def of(self, row: Mapping[str, Any], field: str, column: str, read: Callable[[], bytes]) -> bytes:
        """The row's stretch, encoded by the field's extension. A whole file keeps its bytes."""
        offset = _seconds(row, "offset")
        duration = _seconds(row, "duration") if offset is not None or column == _NEMO_PATH else None
        if not (offset or duration):
            return read()
        data = read() if offset is None else None
        if data is not None and not _seems_longer(data, (duration or 0) + _ROUNDING_SECONDS):
            return data
        try:
            with self._lock:
                return self._cut(*self._opened(row[column], lambda: data or read()), field, offset or 0, duration)
        except FieldError as error:
            if data is not None:  # there may have been nothing to cut, and an op that decodes it will report it
                return data
            raise TableError(f'the offset and duration cannot be taken from the file in "{column}": {error}') from None

    def _opened(self, name: Any, read: Callable[[], bytes]) -> tuple[bytes, "Recording"]:
        from shardmr.formats.codecs.recordings import open_recording

        if self._last is None or self._last[0] != name:
            self.close()
            self._last = name, (data := read()), self._stack.enter_context(open_recording(data))
        return self._last[1:]

    def _cut(self, data: bytes, recording: "Recording", field: str, offset: float, duration: float | None) -> bytes:
        from shardmr.formats.codecs import audio, ffmpeg
        from shardmr.formats.kinds import Kind, Tag, tagged

        with ffmpeg.reporting_damage(data):
            rate, seconds = recording.rate, recording.frames / recording.rate
            duration = duration or seconds - offset
            if offset >= seconds or offset + duration > seconds + _OVERRUN_SECONDS:
                raise FieldError(
                    f"it ends at {seconds:.2f} s, before {max(offset + duration, offset):.2f} s. {_WAY_OUT}"
                )
            if not offset and duration > seconds - _ROUNDING_SECONDS:
                return data
            sound = recording.read(round(offset * rate), round(duration * rate))
        return audio.encode(
            tagged(sound, Tag(Kind.AUDIO, rate=rate, stored_bits=recording.bits)), codecs.extension(field)
        )


def _seconds(row: Mapping[str, Any], column: str) -> float | None:
    if (cell := row.get(column)) is None or cell == "" or cell != cell:
        return None
    with suppress(TypeError, ValueError):
        if 0 <= float(cell) < math.inf:
            return float(cell)
    raise TableError(f'the column "{column}" holds {cell!r:.40}, and should have seconds, such as 1.5. {_WAY_OUT}')


def _seems_longer(data: bytes, seconds: float) -> bool:
    """A quick look at the header spares most rows the decoding."""
    from shardmr.formats.codecs.audio import soundfile

    with suppress(soundfile().LibsndfileError), soundfile().SoundFile(io.BytesIO(data)) as file:
        return bool(not file.frames or file.frames > seconds * file.samplerate)
    return True
