"""Tasks that write their shares into one folder, with no scheduler."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import INLINE, ROOT, captions, cli, keys, make_shards, plain, run_script, upper

import shardmr as smr


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=6),
    st.integers(2, 7).flatmap(lambda count: st.permutations(range(count))),
    st.sampled_from(["", "part-%03d.tar"]),
    st.booleans(),
)
def test_the_folder_has_every_sample_once_all_tasks_have_run(tmp_path_factory, counts, order, name, is_stored):
    folder = tmp_path_factory.mktemp("array")
    data = (
        smr.read(make_shards(folder / "in", counts))
        if is_stored
        else smr.from_items(captions(range(sum(counts))), samples_per_shard=3)
    )
    pieces = data.map(upper).split(len(order))
    for done, task in enumerate(order, 1):
        assert keys(pieces[task].write(f"{folder}/out/{name}", **INLINE).dataset) == keys(pieces[task])
        if done < len(order):
            with pytest.raises(smr.ShardmrError, match="unfinished job array"):
                smr.read(folder / "out").count()
    assert plain(smr.read(folder / "out")) == plain(data.map(upper))
    assert not any(pieces[task].write(f"{folder}/out/{name}", **INLINE).shards_run for task in order)


def test_status_names_the_tasks_to_submit_and_nothing_takes_the_folder_for_finished(tmp_path):
    data, out = smr.read(make_shards(tmp_path / "in", [2] * 8)), tmp_path / "out"
    pieces = data.map(lambda sample: {**sample, "txt": b"%d" % (1 // (not (tmp_path / "broken").exists()))}).split(8)
    for task in (0, 5):
        pieces[task].write(out, **INLINE)
        pieces[task].write_table(tmp_path / "tables", **INLINE)
    (tmp_path / "broken").touch()
    with pytest.raises(smr.ShardmrError):
        pieces[3].write(out, **INLINE)
    assert "2 of 8 tasks are done\n  Not begun, or stopped: --array=1-4,6-7" in cli("status", out).stdout
    assert json.loads(cli("status", out, "--json").stdout)["tasks"]["missing"] == "1-4,6-7"
    assert (
        "job array" in str(cli("check", out, "--client", "inline", status=1))
        and smr.read(out, partial=True).count() == 4
    )
    for use in (
        lambda: list(smr.read(f"{out}/*.tar")),
        smr.attach(out).result,
        lambda: list(smr.from_table(tmp_path / "tables")),
    ):
        with pytest.raises(smr.ShardmrError, match="--array=1-4,6-7"):
            use()


@pytest.mark.parametrize("name", ["", "%d.tar"])
def test_tasks_that_disagree_are_refused_and_may_replace_the_array(tmp_path, name):
    data, out = smr.read(make_shards(tmp_path / "in", [2] * 6)), f"{tmp_path}/out/{name}"
    for piece in data.split(3):
        piece.write(out, **INLINE)
    others = {"3 tasks, and this one is of 2": data.split(2), "other ops": data.map(upper).split(3)}
    others["other inputs"] = smr.read(sorted((tmp_path / "in").glob("*.tar"))[:5]).split(3)
    for message, pieces in others.items():
        with pytest.raises(smr.ShardmrError, match=message):
            pieces[1].write(out, **INLINE)
    first, last = data.map(upper).split(2)
    last.write(out, existing="overwrite", **INLINE)
    with pytest.raises(smr.ShardmrError, match=r"--array=0\)"):
        smr.read(tmp_path / "out").count()
    first.write(out, existing="overwrite", **INLINE)
    assert plain(smr.read(tmp_path / "out")) == plain(data.map(upper))


def test_a_piece_that_was_written_as_a_job_of_its_own_is_reused(tmp_path):
    files = sorted(make_shards(tmp_path / "in", [2] * 4).glob("*.tar"))
    smr.read(files[2:]).write(f"{tmp_path}/out/%d.tar", **INLINE)
    assert smr.read(files).split(2)[1].write(f"{tmp_path}/out/%d.tar", **INLINE).shards_reused == 2
    assert smr.read(tmp_path / "out").count() == 4


def test_tasks_run_at_once_through_the_batch_file_while_a_reader_follows(tmp_path):
    data = smr.read(make_shards(tmp_path / "in", [3] * 12))
    (tmp_path / "same.py").write_text("def process_sample(sample):\n    return sample\n")
    command = [
        sys.executable,
        "-m",
        "shardmr",
        "map",
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--fn",
        f"{tmp_path}/same.py:process_sample",
    ]

    def task(number):
        env = {**os.environ, "SLURM_ARRAY_TASK_ID": str(number)}
        return subprocess.run(
            ["bash", ROOT / "cluster/array.sbatch", "4", *command], env=env, capture_output=True, text=True
        )

    with ThreadPoolExecutor(4) as threads:
        runs = threads.map(task, range(4))
        assert plain(smr.read(tmp_path / "out", follow=True)) == plain(data)
        assert [run.stderr for run in runs if run.returncode] == []
    assert "from 0 to N - 1" in cli(*command[3:], "--task", "4/4", status=2).stderr


def test_a_workers_child_under_srun_is_no_rank(tmp_path):
    make_shards(tmp_path / "in", [40])
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "4"}
    source = """
        def count(sample):
            return {"cls": len(smr.read("in").loader(5, workers=0))}
        print(count(0), list(smr.from_items([{"cls": 0}]).map(count, 1, processes=True))[0]["cls"])
    """
    assert run_script(tmp_path, source, env={**os.environ, **step})[0].split() == ["{'cls':", "2}", "8"]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 3, 7, 9]), st.booleans()), min_size=2, max_size=3),
    st.sampled_from(["overwrite", "keep"]),
    st.sampled_from(["", "part-%03d.tar"]),
    st.randoms(),
)
def test_running_again_in_other_pieces_leaves_each_sample_once(tmp_path_factory, runs, existing, name, rng):
    folder = tmp_path_factory.mktemp("again")
    make_shards(folder / "in", [3, 5, 4, 6])
    (late := folder / "in/in-000.tar").rename(folder / "late")
    for at, (count, adds_input) in enumerate(runs):
        if adds_input and not late.exists():
            (folder / "late").rename(late)
        data = smr.read(folder / "in")
        for piece in rng.sample(data.split(count), count):
            piece.write(f"{folder}/out/{name}", **INLINE, existing=existing if at else "check")
        assert sorted(keys(smr.read(folder / "out"))) == keys(data)
        status = smr.attach(folder / "out").status()
        assert (status.state, status.written) == ("done", len(keys(data)))


def test_one_job_and_an_array_that_cuts_its_shards_do_not_add_up(tmp_path):
    data = smr.read(make_shards(tmp_path / "in", [4, 4]))
    data.write(tmp_path / "out", **INLINE)
    with pytest.raises(smr.ShardmrError, match="would be there twice"):
        data.split(4)[0].write(tmp_path / "out", **INLINE)
    assert keys(smr.read(tmp_path / "out")) == keys(data)


def test_tasks_that_cut_other_data_are_refused(tmp_path):
    def table(numbers, **options):
        (tmp_path / "rows.csv").write_text("key,a,b\n" + "".join(f"k{n},{n},x\n" for n in numbers))
        return smr.from_table(tmp_path / "rows.csv", **options)

    rows = list(captions(range(10)))
    pairs = [
        (lambda: smr.from_items(rows, samples_per_shard=5), lambda: smr.from_items(rows[::-1], samples_per_shard=5)),
        (lambda: table(range(10)), lambda: table(range(10, 20))),
        (lambda: table(range(10)), lambda: smr.from_table(tmp_path / "rows.csv", columns=["a"])),
    ]
    for at, (first, second) in enumerate(pairs):
        first().split(2)[0].write(tmp_path / f"{at}", **INLINE)
        with pytest.raises(smr.ShardmrError, match="other inputs than this task"):
            second().split(2)[1].write(tmp_path / f"{at}", **INLINE)


def test_an_array_can_be_cancelled_and_awaited_while_some_tasks_are_queued(tmp_path):
    started = threading.Event()
    pieces = (
        smr.read(make_shards(tmp_path / "in", [2000, 1])).map(lambda s: started.set() or time.sleep(0.05) or s).split(2)
    )
    with ThreadPoolExecutor() as threads:
        task = threads.submit(pieces[0].write, tmp_path / "out", **INLINE, version=1)
        assert started.wait(60)
        (job := smr.attach(tmp_path / "out")).cancel()
        assert "cancelled" in str(task.exception())
    assert job.status().state == "cancelled"
    with pytest.raises(smr.ShardmrError, match="--array=0-1"):
        job.result()
