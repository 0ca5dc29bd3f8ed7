"""`fetch` against servers that break the rules, through proxies, and with robots.txt. All are on loopback."""

import gzip
import socket
import socketserver
import struct
import time
import urllib.request

import pytest
from media_files import sound, tone
from odd_replies import odd_replies
from servers import UrlServer, serving
from support import INLINE, cli, encoded, photo

import shardmr as smr

JPEG = encoded(photo(16, 16, 0))
PUBLIC = "93.184.216.34"  # only ever named to a proxy of the test's own, which connects nowhere


class RawServer(socketserver.ThreadingTCPServer):
    """Sends the same bytes for each request, in pieces of `step`, and notes the requests' heads."""

    daemon_threads = True

    def __init__(self, reply, step=2**20):
        super().__init__(("127.0.0.1", 0), _RawHandler)
        self.reply, self.step, self.heads, self.url = reply, step, [], f"http://127.0.0.1:{self.server_address[1]}"

    def handle_error(self, *_):
        pass


class _RawHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.server.heads.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
        for at in range(0, len(self.server.reply), self.server.step):
            self.wfile.write(self.server.reply[at : at + self.server.step])


def plain(body, status=b"200 OK"):
    return b"HTTP/1.1 %s\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s" % (status, len(body), body)


def fetched(url, to="jpg", **options):
    return [own[to] for own in smr.from_items([{"url": url}]).fetch(to=to, retries=0, **options)]


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.parametrize("name", odd_replies(JPEG))
def test_what_urllib_takes_is_taken(name):
    with serving(RawServer(odd_replies(JPEG)[name])) as server:
        assert urllib.request.urlopen(server.url).read() in (JPEG, server.reply.partition(b"\r\n\r\n")[2])
        for step in (2**20, max(len(server.reply) // 100, 7)):
            server.step = step
            assert fetched(server.url, allow_private=True) == [JPEG]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (plain(JPEG)[:-9], "cut short"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(JPEG), JPEG), "cut short"),
        (plain(gzip.compress(JPEG)[:-9], b"200 OK\r\nContent-Encoding: gzip"), "cut short"),
        (plain(gzip.compress(JPEG + bytes(10**6)), b"200 OK\r\nContent-Encoding: gzip"), "too large"),
        (plain(JPEG, b"206 Part\r\nContent-Range: bytes 0-%d/99999" % (len(JPEG) - 1)), "HTTP 206"),
        (plain(JPEG, b"200 OK\r\nbad line\r\nX-Robots-Tag : noai"), "opted out"),
        (b"220 mail.example ready\r\n", "connection failed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_leniency_hides_no_loss(reply, cause):
    with serving(RawServer(reply)) as server, pytest.raises(smr.ShardmrError, match=cause):
        fetched(server.url, allow_private=True, max_bytes=10**5)


@pytest.mark.parametrize("field", ["mp4", "mp3", "wav", "pdf", "npy", "flac.gz"])
def test_no_error_page_is_kept_as_media(field):
    pages = [
        b"", b"File not found.", b"\xef\xbb\xbf<!DOCTYPE html>", "<html>gone</html>".encode("utf-16"), b'["error"]',
        "Файл не найден".encode("cp1251"), b"\n" * 200 + b"<html>", b"404", JPEG,
    ]  # fmt: skip
    with serving(RawServer(b"")) as server:
        for page in pages:
            server.reply = plain(page)
            with pytest.raises(smr.ShardmrError, match="it is no "):
                fetched(server.url, field, allow_private=True)
        server.reply = plain(data := b"%PDF-1.4" if field == "pdf" else bytes(50) + sound(tone(), format="MP3"))
        assert fetched(server.url, field, allow_private=True) == [data]


@pytest.mark.parametrize("value", [-8234234234234, "z" * 32, "abc"])
def test_a_checksum_that_is_none_is_named_as_that(value):
    with pytest.raises(smr.ShardmrError, match=r"no MD5.*Name another column"):
        list(smr.from_items([{"url": "http://127.0.0.1/a.jpg", "hash": value}]).fetch(checksum="hash"))


def test_a_proxy_is_given_or_comes_from_the_variables(monkeypatch):
    with serving(RawServer(plain(JPEG))) as proxy, serving(UrlServer({"/a": JPEG})) as server:
        assert fetched(f"http://{PUBLIC}/a?b", proxy=proxy.url.replace("//", "//me:secret@")) == [JPEG]
        assert proxy.heads[0].startswith(f"GET http://{PUBLIC}/a?b ") and "Basic bWU6c2VjcmV0" in proxy.heads.pop()
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            with monkeypatch.context() as patch:
                patch.setenv(name, proxy.url.removeprefix("http://"))
                assert fetched(f"{server.url}/a", allow_private=True) == [JPEG] and proxy.heads.pop()
                assert fetched(f"{server.url}/a", allow_private=True, proxy=False) == [JPEG]
                patch.setenv("no_proxy", "example.org, 127.0.0.1")
                assert fetched(f"{server.url}/a", allow_private=True) == [JPEG] and not proxy.heads
        proxy.reply = plain(b"", b"407 Who are you")
        with pytest.raises(smr.ShardmrError, match=r"proxy refused.*407") as caught:
            fetched(f"https://{PUBLIC}/a", proxy=proxy.url.replace("//", "//me:secret@"))
        assert proxy.heads.pop().startswith(f"CONNECT {PUBLIC}:443 ") and "secret" not in str(caught.value)
    with pytest.raises(smr.ShardmrError, match="http or https"):
        smr.range(1).fetch(proxy="socks5://127.0.0.1")


def test_the_guard_holds_through_a_proxy(monkeypatch):
    def look_up(host, *rest, **options):
        names = {"inner.example": ["10.0.0.1"], "both.example": [PUBLIC, "10.0.0.1"], "gone.example": []}
        if names.get(host) == []:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [found for own in names.get(host, [host]) for found in real(own, *rest, **options)]

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with serving(RawServer(plain(b"", b"302 Found\r\nLocation: http://127.0.0.1/inner"))) as proxy:
        for host in ("127.0.0.1", "2130706433", "[::1]", "inner.example", "both.example", "gone.example", PUBLIC):
            with pytest.raises(smr.ShardmrError, match="allow_private"):
                fetched(f"http://{host}/a", proxy=proxy.url)
        assert len(proxy.heads) == 1


ROBOTS = (
    b"\xef\xbb\xbfUser-agent: other\nDisallow: /\n\nUser-agent: *\nDisallow: /no/\nAllow: /no/but\nDisallow: /*.png$\n"
)


def test_robots_txt_is_read_once_and_what_it_forbids_is_counted(tmp_path):
    paths = ["/a", "/no/a", "/no/but", "/a.png", "/a.png?x", "/moved"]
    replies = {**dict.fromkeys(paths, JPEG), "/robots.txt": ROBOTS, "/moved": (302, {"Location": "/no/a"}, b"")}
    with serving(UrlServer(replies)) as server, serving(UrlServer({"/no/a": JPEG})) as without:
        urls = [server.url + path for path in paths] + [f"{without.url}/no/a"]
        rows = smr.from_items([{"url": url} for url in urls], samples_per_shard=2)
        report = rows.fetch(robots=True, allow_private=True).write(tmp_path / "out", **INLINE)
        assert [sample["url"] for sample in report.dataset] == [urls[0], urls[2], urls[4], urls[6]]
        assert report.filtered_by == {"robots.txt": 3} and not report.failed
        assert sorted(path for path, _ in server.requests) == ["/a", "/a.png?x", "/moved", "/no/but", "/robots.txt"]
        assert len(list(rows.fetch(robots=True, allow_private=True))) == 4
        assert len(list(rows.fetch(robots=True, allow_private=True, headers={"User-Agent": "other/1"}))) == 1
        assert len(list(rows.fetch(allow_private=True))) == 7
        (tmp_path / "urls.csv").write_text("\n".join(["url", *urls]))
        said = cli("fetch", tmp_path / "urls.csv", "-o", f"{tmp_path}/cli/", "--robots", "--allow-private")
        assert "robots.txt" in said.stdout + said.stderr


def test_a_robots_txt_that_cannot_be_had_fails_the_sample_until_a_retry(tmp_path):
    with serving(UrlServer({"/a": JPEG, "/robots.txt": [(503, {}, b""), b""]})) as server:
        for written in (0, 2):
            rows = smr.from_items([{"url": f"{server.url}/a"}] * 2).fetch(robots=True, allow_private=True, retries=0)
            report = rows.write(tmp_path / "out", max_failures=2, retry_failed=bool(written), **INLINE)
            assert (report.written, report.failed) == (written, 2 - written)


def test_a_reset_does_not_end_a_body_and_every_gzip_member_counts():
    class Resetting(RawServer):
        def shutdown_request(self, request):
            time.sleep(0.1)
            request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            request.close()

    with (
        serving(Resetting(b"HTTP/1.0 200 OK\r\n\r\n" + JPEG)) as server,
        pytest.raises(smr.ShardmrError, match="cut short"),
    ):
        fetched(server.url, allow_private=True)
    packed = gzip.compress(JPEG[:400]) + gzip.compress(JPEG[400:])
    with serving(RawServer(plain(packed, b"200 OK\r\nContent-Encoding: gzip"))) as server:
        assert fetched(server.url, allow_private=True) == [JPEG]
