import json
import operator
import shutil
import time
from urllib.request import urlopen

import pytest
from support import INLINE, make_shards, until

import shardmr as smr

HOSTILE = "</script><img src=x onerror=document.title='ran'>"


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[only_loopback])
        yield browser.new_page()
        browser.close()


def gated(folder):
    def process(sample):
        number = int(sample["cls"])
        if number == 1:
            raise ValueError(HOSTILE)
        while number == 14 and not (folder / "gate").exists():
            time.sleep(0.05)
        return sample

    return process


def test_the_page_moves_during_a_job_and_can_be_saved_after(tmp_path, client, page):
    job = (
        smr.read(make_shards(tmp_path / "in", [5] * 8))
        .map(gated(tmp_path))
        .submit(tmp_path / "out", client=client, max_failures=1)
    )
    root, requests = job.dashboard_link.removesuffix("/status"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{root}/shardmr")
    section = page.locator("section", has_text=job.id)
    for text in ("7 / 8", "in-002.tar", HOSTILE):  # the progress, the straggler and the failure
        section.get_by_text(text).wait_for()
    assert section.locator(".cells .r").count() == 1
    (tmp_path / "gate").touch()
    section.get_by_text("8 / 8").wait_for()
    assert page.title() == "shardmr" and all(url.startswith(f"{root}/shardmr") for url in requests)

    cells = "cells => cells.map(cell => cell.className)"
    live = section.locator(".cells i").evaluate_all(cells)
    job.result()
    assert (
        f'shardmr_samples_written_total{{job_id="{job.id}",name="process"}} 39'
        in urlopen(f"{root}/metrics").read().decode()
    )
    assert 'href="shardmr"' in urlopen(f"{root}/status").read().decode()

    def stages(dask_scheduler):
        return {key[1:3] for key in dask_scheduler.cumulative_worker_metrics if key[0] == "execute"}

    until(
        lambda: (
            {("shardmr:process", f"shardmr-{stage}") for stage in ("read", "process", "write")}
            <= set(client.run_on_scheduler(stages))
        )
    )

    job.save_html(tmp_path / "saved.html")
    page.goto((tmp_path / "saved.html").as_uri())
    assert all(text in page.inner_text("main") for text in ("8 / 8", HOSTILE, job.id)) and page.title() == "shardmr"
    assert page.locator(".cells i").evaluate_all(cells) == live != sorted(live, reverse=True)

    smr.read(tmp_path / "in").reduce_by("cls", int, lambda count, _: count + 1, operator.add, client=client)
    page.goto(f"{root}/shardmr")
    shown = page.locator("section", has_text="reduce_by(").first.inner_text()
    assert "LEDGER" not in shown and "\nreduce_by\t" in shown


def test_ranks_appear_under_train_and_under_the_job_that_they_follow(tmp_path, client):
    def views():
        return json.load(urlopen(job.dashboard_link.replace("/status", "/shardmr.json")))

    def hold(sample):
        while sample["cls"] == b"0" and not (tmp_path / "gate").exists():
            time.sleep(0.05)
        return sample

    def fit(context):
        for _ in context.loader(2, workers=0):
            time.sleep(0.05)

    from concurrent.futures import ThreadPoolExecutor

    job = smr.read(make_shards(tmp_path / "in", [4] * 4)).map(hold).submit(tmp_path / "out", client=client)
    with ThreadPoolExecutor() as thread:
        trained = thread.submit(smr.train, fit, job.dataset, client=client)
        try:
            until(
                lambda: (
                    sum(
                        v["state"] == "running" and any(r["wait_share"] > 0.5 for r in v.get("ranks", []))
                        for v in views()
                    )
                    == 2
                )
            )
        finally:
            (tmp_path / "gate").touch()
        assert trained.result().restarts == 0 and job.result().written == 16


def test_notebook_views_escape_what_users_wrote(tmp_path):
    job = (
        smr.read(make_shards(tmp_path / "in", [3]))
        .map(gated(tmp_path))
        .submit(tmp_path / "out", max_failures=1, **INLINE)
    )
    for thing in (job, job.result(), job.status()):
        assert (
            "2 written" in thing._repr_html_()
            and "&lt;img" in thing._repr_html_()
            and "<img" not in thing._repr_html_()
        )
