import json
import re

import pytest
from pages import browsing, get
from support import INLINE, encoded, fits_a_phone, photo

import shardmr as smr

HOSTILE = "\"><img src=x onerror=document.title='ran'>"


@pytest.fixture
def shards(tmp_path):
    items = [
        {
            "__key__": f"k{n}",
            "jpg": b"?" if n == 3 else encoded(photo(seed=n)),
            "txt": HOSTILE,
            "json": {"odd": n % 2, "score": n * 7 % 61},
        }
        for n in range(61)
    ]
    resized = smr.from_items(items, samples_per_shard=10).map(smr.image.Resize(32))
    resized.write(tmp_path / "out", columns={"score": "json.score"}, max_failures=1, **INLINE)
    return tmp_path / "out"


def test_paging_sorting_filtering_keys_histograms_and_failures(shards, page):
    def shown():
        assert fits_a_phone(page) and page.title() != "ran"
        return [int(key[1:]) for key in page.locator("figcaption b").all_inner_texts()]

    def ask(button, **fields):
        for name, text in fields.items():
            page.fill(f"[name={name}]", text)
        with page.expect_navigation():
            page.get_by_role("button", name=button).click()

    good = [n for n in range(61) if n != 3]
    with browsing(shards) as url:
        page.goto(url)
        assert shown() == good[:24] and HOSTILE in page.inner_text("figure >> nth=0")
        page.click("text=Next")
        assert shown() == good[24:48] and "25 to 48 of 60 samples" in page.inner_text("main")
        page.check("[name=descending]")
        ask("Apply", sort="score", where="json.odd=1 AND score < 30")
        assert shown() == sorted((n for n in good if n % 2 and n * 7 % 61 < 30), key=lambda n: -(n * 7 % 61))
        ask("Apply", where=HOSTILE)
        assert "is no filter" in page.inner_text(".error") and page.input_value("[name=where]") == HOSTILE
        ask("Go to key", key="k42")
        assert shown() == [42] and "shard-000004.tar" in page.inner_text("main")
        page.click("text=Histograms")
        page.locator("svg a").first.click()
        assert shown() == [n for n in good if n * 7 % 61 < 4]
        page.locator("figure img").first.click()
        assert shown() == [0]
        page.click("text=Failed samples")
        assert shown() == [3] and "not an image" in page.inner_text(".smr-damaged >> nth=-1")


def test_the_server_gives_out_nothing_but_its_dataset(shards):
    (shards / "secret.txt").write_text("s3cr3t")
    with browsing(shards / "shard-000001.tar") as url:
        for path in ("/secret.txt", "/../secret.txt", f"/{shards}/secret.txt", "/shard-000002.tar", "/.shardmr/"):
            assert get(url, path)[0] == 404
        for path in (
            "/sample?shard=1",
            "/sample?place=10",
            "/sample?place=-1",
            "/?key=k0",
            "/?page=0",
            "/?sort=../secret.txt",
        ):
            status, text = get(url, path)
            assert status == 400 and "s3cr3t" not in text and "<figure" not in text
        assert "No failed samples" in get(url, "/failed")[1] and get(url, "/", host="elsewhere.example")[0] == 403


def test_remote_shards_are_read_only_where_a_page_needs_them(shards, web, bucket, tmp_path):
    (tmp_path / "more.csv").write_text("key,rank\n" + "".join(f"k{n},{-n}\n" for n in range(61)))
    with browsing(f"{web.url}/out/shard-00000{{0..6}}.tar") as url:
        assert get(url, "/")[1].count("<figure") == 24
        assert {path[-5] for path, span in web.requests if span != "bytes=0-0"} == {*"012"}
    bucket.upload(shards, "out")
    with browsing(
        f"{bucket.url}/out/", "--storage-options", json.dumps(bucket.options), "--table", tmp_path / "more.csv"
    ) as url:
        assert (
            re.findall(r">(k\d+)<", get(url, "/?sort=rank")[1])[:2] == ["k60", "k59"] and "k3" in get(url, "/failed")[1]
        )


def test_filters_are_exact_on_large_numbers_and_pass_over_missing_values(tmp_path):
    items = [{"__key__": f"k{n}", "json": {"id": 2**60 + n, **({"size": n} if n % 2 else {})}} for n in range(4)]
    smr.from_items(items).write(tmp_path, **INLINE)
    with browsing(tmp_path) as url:
        for query, expected in (
            (f"where=json.id%3D{2**60 + 3}", "3"),
            ("where=json.size<2", "1"),
            ("sort=json.size", "1302"),
        ):
            assert re.findall(r">k(\d)<", get(url, f"/?{query}")[1]) == [*expected]
        assert "<b>json.size</b>" in get(url, "/columns")[1]
