import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from servers import serving

import shardmr as smr
from shardmr.storage.backends import retry
from shardmr.storage.location import Location


def read_from(answers):
    """Each answer is a pause, a status and a Retry-After. Returns the times of the requests."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(time.monotonic())
            pause, status, retry_after = answers.pop(0)
            time.sleep(pause)
            self.send_response_only(status)
            self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(b"data")

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        assert Location.of(f"http://127.0.0.1:{server.server_port}/a.tar?token=secret").read() == b"data"
    return asked


def test_a_throttle_is_honoured_and_a_stall_is_logged_with_the_url(caplog, monkeypatch):
    monkeypatch.setattr(retry, "_NOTICE_SECONDS", 0.1)
    first, second = read_from([(0, 429, "1"), (0.5, 200, "")])
    assert second - first >= 1 and "secret" not in caplog.text
    assert (
        "a.tar: the server is unavailable (HTTP 429). Waiting 1 s" in caplog.text
        and "a.tar has sent nothing" in caplog.text
    )


def test_a_wait_of_hours_is_refused():
    with pytest.raises(smr.ShardmrError, match=r"asks to wait 7,\d+ s"):
        read_from([(0, 503, formatdate(time.time() + 7200, usegmt=True))])
