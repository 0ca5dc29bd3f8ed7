"""What a server's reply, or the lack of one, means for a download."""

import errno
import re
import socket
import zlib
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote, unquote

import aiohttp
from yarl import URL

from shardmr.common.errors import SampleError, ShardmrError, with_cause
from shardmr.storage.backends.errors import retry_after, scrub

AGENT = "shardmr"
REFUSAL = "shardmr refuses this address"
_OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none"}
_WITH_VALUES = ("max-snippet", "max-image-preview", "max-video-preview", "unavailable_after")
_REDIRECTS = (301, 302, 303, 307, 308)
_PRIVATE = (
    "For your own network, or a proxy that guards it, pass allow_private=True and retry_failed=True "
    "(--allow-private --retry-failed)."
)


class Failed(Exception):
    """One try failed. If another may pass, `wait` is how long the server asks us to wait for it."""

    def __init__(self, cause: str, detail: str = "", wait: float | None = None) -> None:
        self.cause, self.detail, self.wait = cause, detail, wait

    def error(self, url: str, tries: int) -> ShardmrError:
        asks = f"It asks to wait {self.wait:,.0f} s." if self.wait else ""
        words = f"{scrub(url)[:300]}: {self.cause}{f', in {tries} tries' * (tries > 1)}. {self.detail or asks}"
        return with_cause(SampleError(words.strip()), self.cause)


async def body_or_next_url(reply: aiohttp.ClientResponse, url: URL, most: int, honors_opt_outs: bool) -> bytes | URL:
    status = reply.status
    if status in _REDIRECTS and "Location" in reply.headers:
        return checked_url(reply.headers["Location"], url)
    if not 200 <= status < 300 or status in (204, 205) or (status == 206 and not _is_whole(reply)):
        may_pass = status in (408, 425, 429) or status >= 500
        raise Failed(f"HTTP {status}", "", retry_after(reply.headers) if may_pass else None)
    if honors_opt_outs and is_opted_out(reply.headers.getall("X-Robots-Tag", ())):
        raise Failed("opted out", "Its X-Robots-Tag forbids the use.")
    pieces, size = list[bytes](), 0
    while (reply.content_length or 0) <= most and size <= most:
        if not (piece := await reply.content.readany()):
            if len(body := _unpacked(b"".join(pieces), reply.headers.get("Content-Encoding", ""), most)) <= most:
                return body
            break
        pieces.append(piece)
        size += len(piece)
    raise Failed("too large", f"It has over {most:,} bytes. To allow it, raise max_bytes.")


def _is_whole(reply: aiohttp.ClientResponse) -> bool:
    found = re.fullmatch(r"bytes 0-(\d+)/(\d+)", reply.headers.get("Content-Range", ""))
    return bool(found and int(found[1]) + 1 == int(found[2]))


def _unpacked(body: bytes, encoding: str, most: int) -> bytes:
    """Some servers compress unasked, and some only say that they do."""
    if encoding.lower() not in ("gzip", "x-gzip", "deflate") or not re.match(rb"\x1f\x8b|x[\x01^\x9c\xda]", body):
        return body
    found = b""
    with suppress(zlib.error):
        while True:
            found += (stream := zlib.decompressobj(47)).decompress(body, int(most) + 1 - len(found))
            if len(found) > most or (stream.eof and not (body := stream.unused_data).startswith(b"\x1f\x8b")):
                return found
            if not stream.eof:
                break
    raise Failed("cut short", f"Its {encoding} data is not whole.", 0)


def is_opted_out(tags: Iterable[str]) -> bool:
    """Whether `X-Robots-Tag` headers forbid the use. Each may address one crawler, as in "googlebot: noindex"."""
    for tag in tags:
        agent = AGENT
        for rule in tag.lower().split(","):
            name, colon, rest = (text.strip() for text in rule.partition(":"))
            if colon and name not in _WITH_VALUES and " " not in name:
                agent, name = name, rest
            if name in _OPT_OUTS and agent in (AGENT, "img2dataset", "*"):
                return True
    return False


def checked_url(text: str, base: URL | None = None) -> URL:
    """Escapes stay as they are spelled, since a signature may cover them."""
    try:
        url = URL(quote(text.strip().partition("#")[0], "%/:?@!$&'()*+,;=[]~", errors="surrogateescape"), encoded=True)
        url = base.join(url) if base else url
        if url.raw_host and "%" in url.raw_host:
            url = url.with_host(unquote(url.raw_host))
        if url.scheme.lower() in ("http", "https") and url.host and url.port:
            return url.with_scheme(url.scheme.lower())
    except ValueError:
        pass
    raise Failed("bad URL", f"{'It redirects to what' if base else 'It'} is no http or https URL.")


def not_public(error: socket.gaierror | None = None) -> Failed:
    """With an `error`, the address could not be looked up, and so nobody knows where a proxy would go."""
    if error:
        wait = None if error.errno == socket.EAI_NONAME else 0
        return Failed("unknown host", f"This machine cannot check where the proxy would go. {_PRIVATE}", wait)
    return Failed("private address", f"It leads to no public address. {_PRIVATE}")


def network_failure(error: Exception) -> Exception:
    text = scrub(f"{error}.")
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):  # our trouble, and not the sample's
        return OSError(errno.EMFILE, "too many open files. Lower concurrency, or raise `ulimit -n`")
    if REFUSAL in text:
        return not_public()
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return Failed("proxy refused", f"The proxy answers HTTP {error.status}.", 0 if error.status >= 500 else None)
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return Failed("proxy unreachable", f"{text} Check proxy=, or the variables http_proxy and https_proxy.", 0)
    if isinstance(error, aiohttp.ClientSSLError):
        return Failed("TLS error", text)
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return Failed("unknown host", text, None if error.errno == socket.EAI_NONAME else 0)
    if isinstance(error, ValueError):
        return Failed("bad URL", text)
    return Failed("cut short" if isinstance(error, aiohttp.ClientPayloadError) else "connection failed", text, 0)
