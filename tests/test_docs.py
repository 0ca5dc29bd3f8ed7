"""The manual's examples run, and its links lead somewhere.

A page's `python` and `sh` blocks run in order, in a folder with a few photos and shards. Blocks marked `py`, `shell` or
`console` need a GPU, a cluster or a bucket; of those, the Python must at least compile.
"""

import json
import os
import re
import subprocess
import sys

import pytest
from media_files import WORDS, movie, sound, tone, word_tokenizer
from servers import UrlServer, serving
from support import INLINE, ROOT, encoded, photo

import shardmr as smr

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "cluster/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def add_media(folder):
    texts = [" ".join(WORDS[1 + n % 50 : 60 + n % 70]) for n in range(200)]
    (folder / "corpus.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    word_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "a.wav").write_bytes(sound(tone(3)))
    (folder / "manifest.jsonl").write_text('{"audio_filepath": "a.wav", "text": "la"}\n' * 10)
    for n in range(2):
        (folder / f"videos/class{n}").mkdir(parents=True)
        movie(folder / f"videos/class{n}/{n}.mp4")


@pytest.fixture
def urls(tmp_path):
    with serving(UrlServer({f"/{n}": encoded(photo(seed=n % 35)) for n in range(40)})) as server:
        (tmp_path / "urls.csv").write_text("url,txt\n" + "".join(f"{server.url}/{n},A photo\n" for n in range(42)))
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:python|sh)")], ids=lambda page: page.name)
def test_the_examples_run(tmp_path, page, urls):
    for n in range(40):
        (tmp_path / f"photos/class{n % 2}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"photos/class{n % 2}/{n}.jpg").write_bytes(encoded(photo(seed=n)))
    described = smr.from_files(tmp_path / "photos", samples_per_shard=20).map(lambda s: {**s, "json": {"score": 1}})
    described.write(f"{tmp_path}/shards/%d.tar", **INLINE)
    (tmp_path / "captions.csv").write_text("key,txt\nclass0/0,a photo\nclass1/1,another\n")
    add_media(tmp_path)
    (tmp_path / "clean.py").write_text("def process_sample(sample):\n    return sample\n")
    (tmp_path / "page.py").write_text("\n".join(["import shardmr as smr", *blocks(page, "python")]))
    environment = {**os.environ, "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    if page.name not in ("README.md", "jobs.md", "pipelines.md"):  # a cluster for each of the others would take long
        environment["SHARDMR_CLUSTER"] = "inline"
    for command in ([sys.executable, "page.py"], ["bash", "-ec", "".join(blocks(page, "sh"))]):
        run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_sketches_compile_and_links_resolve(page):
    for block in blocks(page, "py"):
        compile(block, page.name, "exec")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
