"""Starts `shardmr browse`, and asks it for pages."""

import http.client
import re
import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def browsing(*arguments):
    command = [sys.executable, "-m", "shardmr", "browse", *map(str, arguments), "--client", "inline"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/\?token=\w+", server.stdout.readline())[0]
        finally:
            server.terminate()


def get(url, path, host=None):
    connection = http.client.HTTPConnection(url.split("/")[2])
    connection.request(
        "GET", path, headers={"Authorization": f"token {url.partition('=')[2]}"} | ({"Host": host} if host else {})
    )
    return (reply := connection.getresponse()).status, reply.read().decode()
