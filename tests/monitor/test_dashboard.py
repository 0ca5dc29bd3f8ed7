import json
import operator
import os
import re
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from servers import LOOPBACK, running
from support import INLINE, cli, fits_a_phone, make_shards, start_script, tar_bytes, until

import shardmr as smr
from shardmr.cluster.scheduler_client import SchedulerClient
from shardmr.loader import reporting
from shardmr.monitor import rank_speed
from shardmr.monitor.progress import Progress
from shardmr.monitor.view import StageView
from shardmr.run.tasks.work import Work
from shardmr.storage.job_files import shuffled_place

HOSTILE = "</script><img src=x onerror=document.title='ran'>"


def open_dashboard(page, client):
    """The page is there once the first job or loader has reached the scheduler."""
    until(lambda: "shardmr" in client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.plugins)))
    page.goto(client.dashboard_link.replace("/status", "/shardmr"))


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
    for text in ("7 / 8", HOSTILE, "unknown", f"shardmr browse {tmp_path}/out --partial"):  # the time left is unknown
        section.get_by_text(text).wait_for()
    assert section.locator(".cells .r").get_attribute("title") == "in-002.tar: running"
    for save in (job.save_html, smr.attach(tmp_path / "out").save_html):
        save(tmp_path / "during.html")
        saved = page.context.browser.new_page()
        saved.goto((tmp_path / "during.html").as_uri())
        assert saved.locator(".cells .r").count() == 1 and f"Saved {time.strftime('%Y')}-" in saved.inner_text("header")

    section.locator(".failure pre").select_text()
    (tmp_path / "gate").touch()
    section.get_by_text("8 / 8").wait_for()
    assert page.evaluate("String(getSelection())").strip() == f"ValueError: {HOSTILE}"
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

    (tmp_path / "out/in-005.tar").unlink()
    smr.read(tmp_path / "in").map(gated(tmp_path)).write(tmp_path / "out", max_failures=1, **INLINE)
    cli("status", tmp_path / "out", "--html", tmp_path / "resumed.html")
    page.goto((tmp_path / "resumed.html").as_uri())
    assert sorted(page.locator(".cells i").evaluate_all(cells)) == [*"dfuuuuuu"]

    smr.read(tmp_path / "in").reduce_by("cls", int, lambda count, _: count + 1, operator.add, client=client)
    page.goto(f"{root}/shardmr")
    shown = page.locator("section", has_text="reduce_by(").first.inner_text()
    assert "\nLEDGER" not in shown and "\nreduce_by\t" in shown


def test_ranks_appear_under_train_and_under_the_job_that_they_follow(tmp_path, client):
    def views():
        """Other tests may have left cards on this cluster."""
        found = json.load(urlopen(job.dashboard_link.replace("/status", "/shardmr.json")))
        return [view for view in found if str(tmp_path) in json.dumps(view)]

    def hold(sample):
        while sample["cls"] == b"0" and not (tmp_path / "gate").exists():
            time.sleep(0.05)
        return sample

    def fit(context):
        for _ in context.loader(2, workers=0):
            time.sleep(0.05)

    job = smr.read(make_shards(tmp_path / "in", [4] * 4)).map(hold).submit(tmp_path / "out", client=client)
    with ThreadPoolExecutor() as thread:
        try:
            until(lambda: sum(map(len, client.processing().values())) == 1 and any(tmp_path.glob("out/*.tar")))
            trained = thread.submit(smr.train, fit, job.dataset, client=client)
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


@pytest.mark.parametrize("ending", ["done", "failed", "cancelled"])
def test_an_open_page_gets_the_end_of_a_job_on_the_default_cluster(tmp_path, page, ending):
    dataset = smr.read(make_shards(tmp_path / "in", [1] * 15)).filter(lambda sample: sample["cls"] != b"1")
    job = dataset.map(gated(tmp_path)).map(
        lambda sample: sample if ending != "failed" or sample["cls"] != b"14" else 1 / 0
    )
    job = job.submit(tmp_path / "out", progress=False)
    page.goto(job.dashboard_link.replace("/status", "/shardmr"))
    card = page.locator(f"#job-{job.id}")
    card.get_by_text("14 / 15").wait_for()
    with page.expect_response("**/shardmr.json*"):  # so the page is known to be open
        pass
    job.cancel() if ending == "cancelled" else (tmp_path / "gate").touch()
    until(lambda: job.status().state == ending)
    card.locator(f".state.{ending}").wait_for()
    assert card.locator("[data-figure=shards]").inner_text() == ("15 / 15" if ending == "done" else "14 / 15")
    assert f"shardmr status {tmp_path}/out --html" in card.inner_text()
    assert card.locator(".cells .x[title^='in-014.tar']").count() == (ending == "failed")
    if ending == "done":
        (view,) = (json.loads(file.read_text()) for file in tmp_path.glob("out/.shardmr/jobs/*.view.json"))
        rate = float(card.locator("[data-figure='samples a second']").inner_text())
        assert rate == pytest.approx(15 / view["seconds"], abs=0.5)


def test_a_shuffle_is_one_card_that_names_its_failures_and_stragglers(tmp_path, client, page):
    shards, long_key = make_shards(tmp_path / "in", [2] * 20), "k" * 140
    (shards / "in-000.tar").write_bytes(tar_bytes([(f"{long_key}.cls", b"1")], tarfile.PAX_FORMAT))
    (shards / "in-007.tar").rename(shards / "slow.tar")  # which now comes last, and is no worker's first
    dataset = smr.read(shards).map(gated(tmp_path)).shuffle_all(0)
    with ThreadPoolExecutor() as thread:
        writing = thread.submit(dataset.write, tmp_path / "out", client=client, max_failures=1, progress=False)
        try:
            open_dashboard(page, client)
            card = page.locator("section", has_text=f"{tmp_path}/out")
            card.locator("td", has_text="slow.tar").wait_for()
            assert card.locator(".state").inner_text() == "running" and card.locator(".cells .f").count() == 1
            assert long_key in card.inner_text() and "process+shuffle_all" in card.inner_text()
            until(lambda: all(name in repr(smr.attach(tmp_path / "out").status()) for name in (long_key, "slow.tar")))
        finally:
            (tmp_path / "gate").touch()
        assert long_key in repr(writing.result())
    card.locator(".state.done").wait_for()
    stages = card.locator("table").first.locator("td:first-child").all_inner_texts()
    assert stages == ["shuffle_all(seed=0)", "write"]
    said = cli("status", tmp_path / "out", "--html", tmp_path / "saved.html").stdout
    page.goto((tmp_path / "saved.html").as_uri())
    assert all(name in text for name in (long_key, "slow.tar") for text in (said, page.inner_text("main")))
    assert fits_a_phone(page) and page.locator(".failure pre").bounding_box()["width"] > 300


def test_scripts_hold_their_jobs_behind_a_prefix_and_older_cards_can_be_reached(tmp_path, page):
    from distributed import Client

    (tmp_path / "job.py").write_text("import shardmr, sys\nshardmr.from_items([{'cls': 1}]).write(sys.argv[1])")
    flags = ["--port", 0, "--scheduler-file", "s.json", "--dashboard-prefix", "/team/dask"]
    with running("dask", "scheduler", *LOOPBACK, *flags, cwd=tmp_path):
        until(lambda: (tmp_path / "s.json").exists() and (tmp_path / "s.json").read_text().endswith("}"))
        with Client(scheduler_file=str(tmp_path / "s.json"), set_as_default=False) as client:
            where, root = ["--scheduler", client.scheduler.address], client.dashboard_link.removesuffix("/status")
            for out in ("a", "b"):
                cli("submit", "job.py", "--detach", *where, "--", out, "--hf-token", "s3cr3t", cwd=tmp_path)
            assert SchedulerClient(client).dashboard_link() == f"{root}/team/dask/status"
            page.goto(f"{root}/team/dask/shardmr")
            scripts = [page.locator("main > section", has_text=f"job.py {out} --hf-token ***") for out in "ab"]
            for script, out in zip(scripts, "ab", strict=True):
                script.locator("section", has_text=f"{tmp_path}/{out}").get_by_text("has no workers").wait_for()
            assert "has no workers" in cli("status", tmp_path / "a").stdout and "s3cr3t" not in page.content()
            worker = ["--no-dashboard", "--no-nanny", "--local-directory", tmp_path]
            with running("dask", "worker", client.scheduler.address, *LOOPBACK, *worker, cwd=tmp_path):
                for script in scripts:
                    script.locator("> .state.done").wait_for()
                assert page.locator("main > section").count() == 2
            scheduler = SchedulerClient(client)
            for number in range(21):
                with Work("reduction", f"count {number}") as work:
                    pass
                scheduler.ask("update", view=work.view.snapshot())
            page.get_by_text("Show older jobs (3)").click()
            scripts[0].wait_for()
            assert page.locator("main > section").count() == 23
            assert not scripts[0].locator("section").is_visible()
            scripts[0].get_by_role("button", name="Show").click()
            scripts[0].locator("section").get_by_text("1 / 1").wait_for()
            page.get_by_text("Dask dashboard").click()
            page.locator("a[href=shardmr]").click()
            page.get_by_text("count 20").wait_for()
            assert page.url == f"{root}/team/dask/shardmr"


def test_a_loader_that_stops_while_its_job_runs_is_shown_as_ended(tmp_path, client, page):
    shards = make_shards(tmp_path / "in", [1] * 60)
    last = max(range(60), key=lambda number: shuffled_place(f"in-{number:03d}.tar"))

    def hold(sample):
        while int(sample["cls"]) == last and not (tmp_path / "gate").exists():
            time.sleep(0.05)
        return sample

    job = smr.read(shards).map(hold).submit(tmp_path / "out", client=client)
    try:
        for _ in (loader := job.dataset.loader(1, workers=0, format="numpy")):
            break
        page.goto(job.dashboard_link.replace("/status", "/shardmr"))
        row = page.locator(f"#job-{job.id} tr", has_text="ended")
        shown = float(row.locator("[data-name='waiting for data']").inner_text().removesuffix("% overall"))
        assert shown == pytest.approx(100 * loader.wait_share, abs=20) and job.status().state == "running"
    finally:
        (tmp_path / "gate").touch()
    assert job.result().written == 60


def test_ranks_without_a_job_show_their_replaced_samples_and_padding(tmp_path, client, page, monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", client.scheduler.address)
    shards = smr.read(make_shards(tmp_path / "in", [8]))
    ids = shards.map(lambda sample: {"ids": np.ones(3 // (sample["cls"] != b"5"))})
    loaders = [
        ids.loader(
            2, workers=0, format="numpy", rank=rank, world_size=2, on_error="replace", collate=smr.Pad({"ids": 0}, 4)
        )
        for rank in range(2)
    ]
    assert [len(list(loader)) for loader in loaders] == [2, 2]
    open_dashboard(page, client)
    card = page.locator("section", has_text=f"{tmp_path}/in")
    card.locator("td", has_text="ended").nth(1).wait_for()
    assert card.locator("[data-name=padding]").all_inner_texts() == ["25%", "25%"]
    assert sorted(card.locator("[data-name='bad samples']").all_inner_texts()) == ["0", "1"] and fits_a_phone(page)
    until(lambda: "shardmr-reports" not in [thread.name for thread in threading.enumerate()])


def test_a_stream_shows_its_skipped_samples_and_its_rows_padding(tmp_path, client, page, monkeypatch):
    monkeypatch.setenv("SHARDMR_CLUSTER", client.scheduler.address)
    ids = smr.read(make_shards(tmp_path / "in", [8])).map(lambda sample: {"ids": np.ones(3 // (sample["cls"] != b"5"))})
    list(ids.pack_sequences("ids", 8, split=False).stream(2, 5, lanes=1, workers=0, format="numpy", on_error="skip"))
    open_dashboard(page, client)
    row = page.locator("section", has_text=f"{tmp_path}/in").locator("tr", has_text="ended")
    assert [row.locator(f"[data-name='{name}']").inner_text() for name in ("step", "bad samples", "padding")] == [
        "5",
        "1",
        "25%",
    ]
    until(lambda: "shardmr-reports" not in [thread.name for thread in threading.enumerate()])


def test_two_loaders_of_a_job_have_a_row_each_and_a_killed_one_falls_silent(tmp_path, client, page):
    source = """
        loaders = [iter(smr.read(sys.argv[1]).loader(size, workers=0, format="numpy")) for size in (1, 1)]
        [next(own) for own in (*loaders, loaders[1])], time.sleep(600)
    """
    with start_script(
        tmp_path,
        source,
        make_shards(tmp_path / "in", [9]),
        env={**os.environ, "SHARDMR_CLUSTER": client.scheduler.address},
    ) as script:
        try:
            open_dashboard(page, client)
            cards = page.locator("section", has_text=f"{tmp_path}/in")
            until(lambda: len(set(cards.locator("[data-name=step]").all_inner_texts())) == 2)
            assert cards.locator("[data-name=state]").all_inner_texts() == ["running"] * 2
        finally:
            script.kill()
    until(lambda: cards.locator("[data-name=state]").all_text_contents() == ["silent"] * 2, 20)
    assert not cards.locator(".state.running").count()


def test_training_figures_cover_more_than_the_last_second():
    clock, reports = {"rank": 0, "steps": 0, "waited": 0.0, "seconds": 0.0}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rank_speed, "listeners", [reports.append]), patch.setattr(reporting, "_SECONDS", 0.02)
        with reporting.reporting("loader", "", 0, 1, None, [], lambda: dict(clock)):
            for steps, waited in ((8, 0.0), (0, 1.0)):  # a quick second, and one of waiting
                clock.update(steps=clock["steps"] + steps, waited=waited, seconds=clock["seconds"] + 1)
                until(lambda: reports and reports[-1]["seconds"] == clock["seconds"])
    first = next(own for own in reports if own["seconds"] == 2)
    assert (first["steps_per_second"], first["wait_share"]) == (4, 0.5) == tuple(reports[-1]["overall"].values())


def test_the_ledger_of_a_shuffle_that_writes_adds_up_and_names_its_causes(tmp_path, client, page):
    def sound(sample):
        return {**sample, "ratio": 1 / (int(sample["cls"]) % 300)}

    def hold(sample):
        while int(sample["cls"]) == 1 and not (tmp_path / "gate").exists():
            time.sleep(0.05)
        return sample

    def is_short(sample):
        return int(sample["cls"]) < 590

    dataset = smr.read(make_shards(tmp_path / "in", [300] * 2)).map(sound).filter(is_short)
    dataset = dataset.shuffle_all(0).reshard(147).map(hold)
    with ThreadPoolExecutor() as thread:
        writing = thread.submit(dataset.write, tmp_path / "out", client=client, max_failures=2, progress=False)
        try:
            open_dashboard(page, client)
            card = page.locator("section", has_text=f"{tmp_path}/out")
            card.get_by_text("3 / 4").first.wait_for()
            terms = card.locator("[data-term]").evaluate_all(
                "all => all.map(own => [own.dataset.term, +own.innerText])"
            )
            assert dict(terms) == {
                "read": 600, "+ added": 0, "= written": 441, "+ filtered": 10, "+ failed": 2, "+ to come": 147,
            }  # fmt: skip
            assert re.search(r"ZeroDivisionError.*\t2\n", card.inner_text())
            assert fits_a_phone(page)
            page.set_viewport_size({"width": 390, "height": 800})
            lines = "all => all.map(own => (range => (range.selectNodeContents(own), range.getClientRects().length))(new Range))"
            assert {*card.locator("[data-term], td.number, [data-figure=shards]").evaluate_all(lines)} == {1}
        finally:
            (tmp_path / "gate").touch()
        assert writing.result().written == 588


def test_a_stopped_jobs_card_counts_every_shard_that_is_there(tmp_path, client):
    def stop_late(sample):
        time.sleep(0.02)
        return sample if sample["cls"] != b"20" else 1 / 0

    job = smr.read(make_shards(tmp_path / "in", [1] * 40)).map(stop_late).submit(tmp_path / "out", client=client)
    with pytest.raises(smr.ShardmrError):
        job.result()
    views = json.load(urlopen(job.dashboard_link.replace("/status", "/shardmr.json")))
    (view,) = (own for own in views if own["id"] == job.id)
    assert view["shards_done"] == view["ledger"]["written"] == len([*tmp_path.glob("out/*.tar")])


def test_a_workers_start_up_is_no_straggling():
    def stragglers(firsts, others):
        stage = StageView("write", [*"abcdefgh"], Progress([1] * 8, shown=False))
        for task, seconds in enumerate([*firsts, *others]):
            stage.start(task, task < len(firsts), False)
            stage.took(task, seconds)
        return [name for _, name, *_ in stage.snapshot("done")["stragglers"]]

    assert stragglers([8, 9], [0.1, 0.1, 0.1]) == stragglers([8], [0.1, 0.1]) == []
    assert stragglers([8, 40], [0.1, 0.1, 5]) == ["b", "e"]


def test_the_time_left_follows_the_last_slow_shard(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("shardmr.monitor.progress.time", SimpleNamespace(monotonic=lambda: clock.now))
    progress = Progress([10] * 40, shown=False, counts=lambda _: (20, 0))
    for task in range(39):
        progress.finish(task, None)
    for samples in range(1, 20):  # one every two seconds, of a shard that was read at once
        clock.now += 2
        progress.report(39, samples, 1.0)
        assert samples == 1 or progress.left() == pytest.approx(40 - clock.now, abs=1)
    clock.now += 10
    assert progress.left() is None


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
