"""The browser as a curator uses it: to find samples, take their keys away, and see why others failed."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from media_files import movie, sound, tone
from pages import browsing, get
from support import INLINE, cli, encoded, fits_a_phone, keys, make_shards, photo, until, write_tar

import shardmr as smr

ODD = ["key", " two  spaces ", '"quoted", with a comma', "#1", "<b>x</b>", "007", "猫"]
NAMES = [*ODD, *(f"k{n}" for n in range(len(ODD), 60))]


@pytest.fixture
def shards(tmp_path):
    items = [
        {"__key__": key, "txt": "a", "json": {"lang": ["en", "de"][n % 2], **({"size": n} if n % 5 else {})}}
        for n, key in enumerate(NAMES)
    ]
    smr.from_items(items, samples_per_shard=20).write(tmp_path / "out", **INLINE)
    return tmp_path / "out"


def shown(page):
    assert fits_a_phone(page)
    return page.locator("figcaption b").all_inner_texts()


def downloaded(page, text, path):
    with page.expect_download() as download:
        page.get_by_text(text).click()
    download.value.save_as(path)
    return path


def test_matching_and_ticked_keys_download_as_files_that_the_library_takes(shards, page, tmp_path):
    dataset = smr.read(shards)
    with browsing(shards) as url:
        page.goto(f"{url}&where=json.lang=en")
        matching = downloaded(page, "Download these keys", tmp_path / "matching.txt")
        assert keys(dataset.subset(matching)) == NAMES[::2]
        assert keys(dataset.subset(matching, exclude=True)) == NAMES[1::2]

        page.goto(url)
        assert shown(page)[: len(ODD)] == ODD
        page.click("text=Tick this page")
        page.get_by_text("Ticked (24)").wait_for()
        page.locator("figure input").nth(23).uncheck()
        page.get_by_text("Ticked (23)").wait_for()
        page.click("text=Next")
        page.locator("figure input").nth(1).check()
        page.get_by_text("Ticked (24)").wait_for()
        page.click("text=Previous")
        assert page.locator("figure input:checked").count() == 23
        page.click("#ticked")
        assert shown(page) == [*NAMES[:23], NAMES[25]]
        ticked = downloaded(page, "Download 24 ticked keys", tmp_path / "ticked.txt")

        cli("remove", shards, "--keys", ticked, "--client", "inline")
        assert keys(smr.read(shards)) == [*NAMES[23:25], *NAMES[26:]]
        page.goto(url)
        assert shown(page)[:3] == [*NAMES[23:25], NAMES[26]] and not page.locator(".error").count()


def test_keys_that_would_also_name_other_samples_are_not_given_out(tmp_path):
    for label in range(2):
        write_tar(tmp_path / f"{label}.tar", [{"__key__": "same", "cls": b"%d" % label}])
    with browsing(tmp_path) as url:
        status, text = get(url, "/keys?where=cls=1")
        assert status == 400 and "0.tar" in text and "--rekey" in text


def test_bars_narrow_the_filter_and_histograms_follow_it(shards, page):
    with browsing(shards) as url:
        page.goto(f"{url}&where=json.lang=de&sort=json.size")
        sizes = [n for n in range(1, 60, 2) if n % 5]
        assert f"{len(sizes)} values" in page.locator(".smr-plots > div", has_text="json.size").inner_text()
        page.locator("svg a").nth(-2).click()
        assert shown(page) == ["k57"] and page.input_value("[name=where]").startswith("json.lang=de and ")
        page.click(".smr-conditions >> text=json.lang=de")
        assert shown(page) == ["k56", "k57"]

        page.goto(f"{url}&where=json.lang=de&sort=json.size")
        page.click("text=Show the missing ones")
        assert shown(page) == NAMES[5::10]
        page.locator("figcaption a").nth(1).click()
        page.click("text=Next")
        assert shown(page) == ["k25"] and "Sample 3 of 6" in page.inner_text("main")
        page.click("text=Previous"), page.click("text=Previous")
        assert shown(page) == ["007"] and not page.get_by_text("Previous").count()

        assert get(url, f"/?where={quote('json.size is not missing')}")[1].count("of 48 samples") == 2
        status, text = get(url, "/?where=json.sise>3")
        assert status == 400 and "in any sample" in text and "size" in text and ".tar" not in text.split("<main>")[1]


def test_failed_samples_open_and_a_stopped_job_says_why(tmp_path, page):
    def picky(sample):
        if int(sample["cls"]) in (2, 4, 9):
            raise ValueError(f"no good: {sample['cls'].decode()}")
        return sample

    dataset = smr.read(make_shards(tmp_path / "in", [6, 6])).map(picky)
    names = keys(smr.read(tmp_path / "in"))
    with pytest.raises(smr.ShardmrError):
        dataset.write(tmp_path / "out", max_failures=2, **INLINE)
    with browsing(tmp_path / "out", "--partial") as url:
        page.goto(url)
        assert "did not finish (failed)" in page.inner_text("main")
        page.click("text=Failed samples")
        assert "no good" in page.inner_text("section .error")

        dataset.write(tmp_path / "out", max_failures=3, **INLINE)
        page.reload()
        assert shown(page) == [names[2], names[4], names[9]] and "did not finish" not in page.inner_text("main")
        failed = downloaded(page, "Download these keys", tmp_path / "failed.txt")
        assert keys(smr.read(tmp_path / "in").subset(failed)) == shown(page)
        page.locator("figcaption a").nth(1).click()
        assert shown(page) == [names[4]] and all(
            text in page.inner_text("figure") for text in ("no good: 4", "in picky", "in-000.tar")
        )


def test_shards_that_were_written_again_are_not_called_damaged(tmp_path):
    def write(word):
        items = [{"__key__": f"k{n}", "txt": word * n} for n in range(1, 400, 20)]
        smr.from_items(items, samples_per_shard=10).write(tmp_path, existing="overwrite", **INLINE)

    write("a")
    with browsing(tmp_path) as url:
        assert "aaa" in get(url, "/")[1]
        write("longer")
        status, text = get(url, "/")
        assert status == 200 and text.count("<figure") == 20 and "longerlonger" in text and "aaa" not in text


def test_a_shuffles_failures_can_be_browsed_before_it_has_written_a_shard(tmp_path, client):
    def process(sample):
        while sample["cls"] == b"5" and not (tmp_path / "gate").exists():
            time.sleep(0.05)
        return {**sample, "half": 1 / (int(sample["cls"]) - 1)}

    dataset = smr.read(make_shards(tmp_path / "in", [3, 3])).map(process).shuffle_all(0)
    with ThreadPoolExecutor() as thread:
        writing = thread.submit(dataset.write, tmp_path / "out", client=client, max_failures=1, progress=False)
        try:
            until(lambda: any(tmp_path.glob("out/.shardmr/**/*.json")))
            with browsing(tmp_path / "out", "--partial") as url:
                until(lambda: "division by zero" in get(url, "/failed")[1])
                assert "is still running" in get(url, "/")[1]
        finally:
            (tmp_path / "gate").touch()
        assert writing.result().written == 5


def test_every_sound_and_clip_plays_or_is_shown_as_frames_with_the_reason(tmp_path, page):
    clips = {"h264": {}, "mpeg4": {"codec": "mpeg4"}, "hevc": {"codec": "libx265"}}
    for name, options in clips.items():
        movie(tmp_path / f"{name}.mp4", **options)
    sounds = {own: sound(tone(1), subtype=own) for own in ("DOUBLE", "IMA_ADPCM", "ULAW", "PCM_24")}
    sounds |= {"slow": sound(tone(1)[:2000], 2000), "nine": sound(np.tile(tone(1).reshape(-1, 1), 9))}
    samples = [{"__key__": name, "mp4": (tmp_path / f"{name}.mp4").read_bytes()} for name in clips]
    write_tar(tmp_path / "a.tar", samples + [{"__key__": name, "wav": data} for name, data in sounds.items()])
    with browsing(tmp_path / "a.tar") as url:
        page.goto(url)
        play = "all => Promise.all(all.map(own => (own.muted = true) && own.play().then(() => own.duration)))"
        assert page.locator("audio").evaluate_all(play) == pytest.approx([1] * len(sounds), abs=0.1)
        assert len(page.locator("video").evaluate_all(play)) == 1
        for name in ("mpeg4", "hevc"):
            tile = page.locator("figure", has_text=f"may not play {name} in mp4")
            assert tile.locator("img").evaluate("own => own.naturalWidth > 0 && own.src.includes('webp')")


def test_a_samples_page_shows_its_values_whole_and_in_their_direction(tmp_path, page):
    arabic = "مرحبا بالعالم!"
    sample = {"__key__": "a", "txt": arabic, "md": "é" * 50_000, "npy": np.arange(40) / 7, "json": {"score": 1 / 3}}
    smr.from_items([sample]).write(tmp_path, columns={"third": "json.score"}, **INLINE)
    with browsing(tmp_path) as url:
        page.goto(url)
        assert "(50,000 characters)" in page.inner_text("figure")
        assert page.get_by_text(arabic).evaluate("own => getComputedStyle(own).direction") == "rtl"
        page.click("figcaption a")
        page.get_by_text("Back to the grid").wait_for()
        text = page.inner_text("figure")
        assert text.count(repr(1 / 3)) == 2 and all(repr(n / 7) in text for n in range(40)) and fits_a_phone(page)


def test_a_wrong_name_for_masks_or_boxes_is_refused(tmp_path):
    write_tar(tmp_path / "a.tar", [{"__key__": "a", "jpg": encoded(photo())}])
    for option in ("--masks", "--boxes"):
        said = cli("browse", tmp_path / "a.tar", option, "seg.png", status=1).stderr
        assert re.search(f'{option} names "seg.png".* only jpg', said)
