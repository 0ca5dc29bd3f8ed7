"""Replies that break HTTP's rules as real servers do, and that urllib takes all the same."""

import gzip


def odd_replies(body):
    size, ok = b"Content-Length: %d\r\n" % len(body), b"HTTP/1.1 200 OK\r\n"
    chunked = b"Transfer-Encoding: chunked\r\n\r\n"

    def headed(lines):
        return ok + lines + size + b"\r\n" + body

    return {
        "long header": headed(b"Policy: " + b"a" * 60_000 + b"\r\n"),
        "long reason": b"HTTP/1.1 200 " + b"a" * 20_000 + b"\r\n" + size + b"\r\n" + body,
        "many headers": headed(b"Set-Cookie: a=b\r\n" * 95),
        "two lengths": headed(size),
        "two types": headed(b"Content-Type: image/jpeg\r\n" * 2),
        "space in a name": ok + size + b"Cache Control: none\r\n\r\n" + body,
        "space before the colon": ok + size + b"Server : a\r\n\r\n" + body,
        "no colon": ok + size + b"hello\r\n\r\n" + body,
        "no name": ok + size + b": a\r\n\r\n" + body,
        "odd name": ok + size + b"X-(a)\xe9: a\r\n\r\n" + body,
        "control characters": headed(b"X-A: a\x01\x00\x7f\xffb\r\n"),
        "folded": headed(b"X-A: a\r\n b\r\n"),
        "bad cookie": headed(b'Set-Cookie: a b="; [=;\r\n'),
        "bare LF": headed(b"").replace(b"\r\n", b"\n", 3),
        "no reason": headed(b"").replace(b" OK", b"", 1),
        "two spaces": headed(b"").replace(b" 200", b"  200", 1),
        "HTTP/1.2": headed(b"").replace(b"1.1", b"1.2", 1),
        "until closed": b"HTTP/1.0 200 OK\r\n\r\n" + body,
        "a length that is no number": ok + b"Content-Length: unknown\r\n\r\n" + body,
        "an empty length": ok + b"Content-Length: \r\n\r\n" + body,
        "a negative length": ok + b"Content-Length: -1\r\n\r\n" + body,
        "a list of lengths": ok + b"Content-Length: %d, %d\r\n\r\n" % (len(body), len(body)) + body,
        "more than its length": headed(b"Connection: close\r\n") + b"\r\n<!-- 3 ms -->",
        "more, and kept alive": headed(b"") + b"<!-- 3 ms -->",
        "chunks and a length": ok + size + chunked + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
        "odd chunks": ok + chunked + b"%X ;a=b\r\n%s\r\n0\r\nX: y\r\n\r\n" % (len(body), body),
        "no line after the last chunk": ok + chunked + b"%x\r\n%s\r\n0\r\n" % (len(body), body),
        "chunked twice": ok + chunked[:-2] + chunked + b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
        "identity": headed(b"Transfer-Encoding: identity\r\n"),
        "continue": b"HTTP/1.1 100 Continue\r\n\r\n" + headed(b""),
        "201": headed(b"").replace(b"200", b"201", 1),
        "206, but whole": headed(b"Content-Range: bytes 0-%d/%d\r\n" % (len(body) - 1, len(body))).replace(
            b"200", b"206", 1
        ),
        "an encoding that is none": headed(b"Content-Encoding: UTF-8\r\n"),
        "said to be gzip": headed(b"Content-Encoding: gzip\r\n"),
        "said to be brotli": headed(b"Content-Encoding: br\r\n"),
        "gzip unasked": ok + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(body),
    }
