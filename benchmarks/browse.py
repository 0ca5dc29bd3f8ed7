"""Time the pages of `shardmr browse` on a million small images, in 1,000 shards with one stored column.

python benchmarks/browse.py
"""

import io
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.request import Request, urlopen

from PIL import Image

import shardmr as smr

if __name__ == "__main__":
    folder = Path(tempfile.gettempdir(), "shardmr-benchmarks", "million")
    Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 20).save(buffer := io.BytesIO(), "JPEG")
    jpeg = buffer.getvalue()
    samples = smr.from_items(range(10**6)).map(lambda n: {"__key__": f"{n:07d}", "jpg": jpeg})
    samples.write(
        folder, columns={"score": lambda sample: int(sample["__key__"]) * 0.618 % 1}, progress=False, version=1
    )
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "shardmr", "browse", folder, "-q"], stdout=subprocess.PIPE, text=True
    ) as server:
        url, token = re.search(r"(http\S+)\?token=(\w+)", server.stdout.readline()).groups()
        for page in ("", "?page=41000", "?sort=score", "?where=score%3E0.9", "columns", "?key=0765432", "?key=0000007"):
            request = Request(url + page, headers={"Authorization": f"token {token}"})
            assert urlopen(request).read().count(b"<figure" if page != "columns" else b"<svg")
            print(f"{page or 'the first page, with starting the server':42} {time.perf_counter() - started:5.2f} s")
            started = time.perf_counter()
        server.terminate()
