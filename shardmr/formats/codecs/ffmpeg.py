"""Opens a track of an audio or a video file with FFmpeg, and reads its packets."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

from shardmr.common.errors import FieldError, import_extra
from shardmr.common.settings import limits
from shardmr.common.threads import own_threads
from shardmr.formats.codecs.cuts import MATROSKA, ends_in_zeros, why_cut

# Other formats, such as playlists, would have FFmpeg open the files and URLs that they name.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,wav,w64,aiff,caf,au,nistsphere,flac,wv,mp3,aac,ac3,eac3,amr"
_OPEN_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_ERRORS = {
    "flac": "crccheck+explode",
    "h264": "0",  # it flags damaged frames, and "explode" would also refuse a sound video that starts at an open GOP
}
READS_FIXED_AMOUNTS = ("wav", "w64", "aiff", "au", "caf", "nistsphere")
"""The last packet of these may be short."""
RESET_SECONDS = 1.0
"""A timestamp that goes back by more than this is from a clock that started over."""
_LOG_LOCK = threading.Lock()  # the log's level is the whole process's


class NoTrackError(FieldError):
    pass


def av(kind: str = "video") -> Any:
    return import_extra("av", kind, kind.title())


def damaged(why: str) -> FieldError:
    return FieldError(f"it is damaged, cut short or of another format: {why}. Fetch it again.")


@contextmanager
def reporting_damage(data: bytes) -> Iterator[None]:
    try:
        yield
    except av("audio").FFmpegError as error:
        raise damaged(f"{error.strerror}; its {len(data):,} bytes start with {data[:12]!r}") from None


@contextmanager
def open_track(data: bytes, kind: Literal["audio", "video"]) -> Iterator[Any]:
    """The stream of that kind that FFmpeg chooses. Its errors within the block count as damage."""
    library = av(kind)
    if why := why_cut(data):
        raise damaged(why)
    with reporting_damage(data), ExitStack() as stack:
        with _hearing_errors(data.startswith(MATROSKA)):
            options = {"container_options": _OPEN_OPTIONS, "metadata_errors": "replace"}
            file = stack.enter_context(library.open(io.BytesIO(data), "r", **options))
        cover = library.stream.Disposition.attached_pic
        streams = [own for own in getattr(file.streams, kind) if not own.disposition & cover]
        best = file.streams.best(kind) if streams[1:] else None
        stream = best if best in streams else next(iter(streams), None)
        if stream is None or stream.codec_context is None:
            raise NoTrackError(f"it has no {kind} track that FFmpeg can decode.")
        stream.codec_context.thread_count = own_threads() or 0 if kind == "video" else 1
        stream.codec_context.options = {
            "err_detect": _ERRORS.get(codec_of(stream), "explode"),
            "max_pixels": str(min(limits.image_pixels, 2**31 - 1)),
        }
        yield stream


def codec_of(stream: Any) -> str:
    return stream.codec_context.codec.canonical_name


def format_of(stream: Any) -> str:
    return stream.container.format.name.partition(",")[0]


def packets_of(data: bytes, stream: Any) -> list[Any]:
    """All of a stream's, after checking that the file is whole."""
    file, form = stream.container, format_of(stream)
    with _hearing_errors(form == "matroska"):
        packets = [packet for packet in file.demux() if packet.size]
    if form not in READS_FIXED_AMOUNTS and (bad := next((own for own in packets if own.is_corrupt), None)):
        raise damaged(f"the packet at byte {bad.pos or 0:,} is not whole")
    for own in file.streams if form == "mov" else ():
        if any(entry.pos + entry.size > file.size for entry in own.index_entries[-1:]):
            raise damaged(f"its index leads past its {file.size:,} bytes")
    if form in ("avi", "mov", "flv") and packets and ends_in_zeros(data, (packets[-1].pos or 0) + packets[-1].size):
        raise damaged("its end is all zeros, as in a download that was not finished")
    return [packet for packet in packets if packet.stream_index == stream.index]


@contextmanager
def _hearing_errors(is_matroska: bool) -> Iterator[None]:
    """FFmpeg passes over what it cannot parse of a Matroska file, and says so only in its log."""
    if not is_matroska:
        yield
        return
    log = av().logging
    with _LOG_LOCK, log.Capture() as lines:
        level, skips = log.get_level(), log.get_skip_repeated()
        log.set_level(log.ERROR), log.set_skip_repeated(False)
        try:
            yield
        finally:
            log.set_level(level), log.set_skip_repeated(skips)
    for _, name, text in lines:
        if name.startswith("matroska") and "prematurely" not in text:  # as a live recording may well end
            raise damaged(text.strip().rstrip("."))
