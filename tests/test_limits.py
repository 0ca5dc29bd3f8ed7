"""Large and odd input: what it costs, and that text stays text."""

import gzip
import json
import os
import subprocess
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import INLINE, captions, cli, plain, start_script, until, write_tar

import shardmr as smr
from shardmr.cli.shell_lines import filled
from shardmr.common.lazy import collector_paused
from shardmr.run.exchange.offset_table import OffsetTable

JOB = {**INLINE, "pool": 0}


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("op", [lambda data: data, lambda data: data.shuffle_all(0)])
def test_large_samples_cost_at_most_three_copies_of_one(tmp_path, op):
    size = 40 * 10**6
    write_tar(tmp_path / "a.tar", captions(range(3), size))
    assert peak_of(lambda: op(smr.read(tmp_path / "a.tar")).write(tmp_path / "out", **JOB)) < 3 * size
    assert sorted(len(sample["txt"]) for sample in smr.read(tmp_path / "out")) == [size] * 3


def test_a_reducer_does_not_hold_a_sample_of_each_spill(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmr.run.exchange.spills._MERGE_BYTES", 2**20)
    for shard in range(20):
        small = [{"__key__": f"{n:02d}_{shard:02d}", "bin": b"x"} for n in range(1, 40)]
        write_tar(tmp_path / f"in/{shard}.tar", [{"__key__": f"00_{shard:02d}", "bin": bytes(2 * 10**6)}, *small])
    assert peak_of(lambda: smr.read(tmp_path / "in").sort().write(tmp_path / "out", **JOB)) < 20 * 10**6
    assert plain(smr.read(tmp_path / "out")) == sorted(plain(smr.read(tmp_path / "in")), key=lambda s: s["__key__"])


@given(st.integers(1, 300), st.integers(1, 5), st.randoms())
def test_the_table_of_offsets_gives_each_parts_ranges(spills, parts, random):
    offsets = np.random.default_rng(spills).integers(0, 3, (spills, parts + 1)).cumsum(1).tolist()
    table = OffsetTable(range(spills), random.sample(list(enumerate(offsets)), spills))
    for part in range(parts):
        expected = [(spill, *row[part : part + 2]) for spill, row in enumerate(offsets) if row[part] < row[part + 1]]
        assert table.ranges(part) == expected and table.sizes[part] == sum(end - start for _, start, end in expected)


def test_a_large_gz_field_is_refused_before_it_is_held(limit):
    limit("decompressed_bytes", 10**8)
    dataset = smr.from_items([{"txt.gz": gzip.compress(bytes(2 * 10**8), 1)}]).decode()

    def refused():
        with pytest.raises(smr.ShardmrError, match="decompressed_bytes"):
            list(dataset)

    assert peak_of(refused) < 3 * 10**7


@pytest.mark.parametrize("depth", [300, 600, 900, 100_000])
@collector_paused()  # at the depth of the limit, it could not even close a generator
def test_deeply_nested_json_works_or_names_its_sample(tmp_path, depth):
    nested = '{"a":' * depth + "1" + "}" * depth
    write_tar(tmp_path / "a.tar", [{"__key__": "deep", "json": nested.encode()}])
    (tmp_path / "a.jsonl").write_text(f'{{"key": "deep", "json": {nested}}}')
    for dataset in (smr.read(tmp_path / "a.tar").decode(), smr.from_table(tmp_path / "a.jsonl")):
        for use in (
            list,
            lambda data: list(data.batch(1)),
            lambda data: list(data.shuffle_all(0)),
            lambda data: list(data.map(dict, num_parallel_calls=1, processes=True)),
            lambda data: data.write(tmp_path / "out", existing="overwrite", **JOB).written,
        ):
            try:
                assert use(dataset)
            except smr.ShardmrError as error:
                assert "deep" in str(error) or "line 1" in str(error)


@pytest.mark.parametrize(
    "line",
    [
        "printf '[%s]' {}",
        'printf "[%s]" "{}"',
        "printf '[%s]' '{}'",
        "printf '[%s]' $'{}'",
        """printf %s "$(printf "[%s]" {})" """,
        """printf %s "$(printf "[%s]" "{}")" """,
        """printf %s "$( (printf "[%s]" '{}'))" """,
        """printf %s "`printf '[%s]' {}`" """,
        """true "it's" # don't\nprintf '[%s]' {}""",
        'printf %s "$(cat <<END\n[{}]\nEND\n)"',
    ],
)
def test_a_value_in_a_shell_line_is_one_word_of_data(tmp_path, line):
    value = "a  * $(touch ran) 'b\" `c`"
    assert subprocess.check_output(filled(line, {"": value}), cwd=tmp_path, text=True) == f"[{value}]"


def test_only_numbers_go_into_the_shells_arithmetic():
    assert subprocess.check_output(filled("echo $(( ({}) + 1 )) '{}'", {"": "7"})) == b"8 7\n"
    with pytest.raises(smr.ShardmrError, match="Give numbers"):
        filled("echo $(( {} + 1 ))", {"": "a[$(touch ran)]"})


def test_a_key_cannot_steer_a_terminal_or_forge_a_line(tmp_path, caplog):
    key = "a\x1b]0;title\x07\nforged\x9b"
    write_tar(tmp_path / "in/a.tar", [{"__key__": key, "cls": b"x\x1b[2J", "f\x1b[0m": b"1"}])
    dataset = smr.read(tmp_path / "in")
    with pytest.raises(smr.ShardmrError) as caught:
        list(dataset.decode())
    assert not list(dataset.shell("exit 1", on_error="skip"))
    report = dataset.decode().write(tmp_path / "out", max_failures=1, **JOB)
    shown = [str(caught.value), caplog.text, repr(report), cli("status", tmp_path / "out").stdout]
    shown += [cli(command, tmp_path / "in").stdout for command in ("info", "show", "stats", "tsv")]
    shown += [cli("check", "--decode", tmp_path / "in", status=1).stdout]
    for text in shown:
        assert not {"\x1b", "\x07", "\x9b"} & {*text} and "\nforged" not in text
    assert json.loads(next(iter(smr.read(tmp_path / "out/.shardmr/failed")))["error.json"])["key"] == key


def test_the_first_half_of_a_shuffle_can_be_seen_and_cancelled(tmp_path):
    reached, errors = threading.Event(), []

    def slow(sample):
        reached.set()
        threading.Event().wait(0.05)
        return sample

    def run(fn, count):
        try:
            smr.from_items(captions(range(count)), samples_per_shard=1).map(fn).shuffle_all(0).write(tmp_path, **JOB)
        except smr.ShardmrError as error:
            errors.append(str(error))

    (thread := threading.Thread(target=run, args=(slow, 2000))).start()
    reached.wait()
    job = smr.attach(tmp_path)
    until(lambda: "in shuffle_all(seed=0)" in repr(job.status()))
    job.cancel()
    thread.join()
    assert job.status().state == "cancelled" and "cancelled" in errors[0]
    run(lambda sample: 1 / 0, 3)
    assert job.status().state == "failed" and "ZeroDivisionError" in job.status().error
    run(dict, 3)
    assert job.result().written == 3 and len(errors) == 2


def test_old_shards_do_not_pass_for_those_of_a_shuffle_that_has_yet_to_make_them(tmp_path):
    def run(count):
        numbers = smr.from_items(captions(range(count))).map(lambda sample: {"cls": 1 // (int(sample["cls"]) < 4)})
        return numbers.shuffle_all(0).write(tmp_path, **JOB)

    run(3)
    with pytest.raises(smr.ShardmrError, match="ZeroDivisionError"):
        run(5)
    for source, follow in ((tmp_path, False), (tmp_path / "shard-000000.tar", False), (tmp_path, True)):
        with pytest.raises(smr.ShardmrError, match=r"(?s)unfinished job \(failed in .*ZeroDivisionError"):
            list(smr.read(source, follow=follow))
    assert smr.read(tmp_path, partial=True).count() == 3 and run(4).dataset.count() == 4


@pytest.mark.parametrize("setting", ['A="Bearer hush"', "A='b hush' B=c", "A=$(echo hush)", r"A=b\ hush"])
def test_a_commands_variables_stay_secret(setting):
    assert "hush" not in repr(smr.read(f"pipe:{setting} cat a.tar"))


@pytest.mark.parametrize("value", ["lots", "-1", "0", "nan"])
def test_a_bad_limit_in_the_environment_is_an_error(tmp_path, value):
    environment = {**os.environ, "SHARDMR_IMAGE_PIXELS": value}
    assert f"SHARDMR_IMAGE_PIXELS={value} is no limit" in cli("check", tmp_path, status=1, env=environment).stderr
    assert "is no limit" in start_script(tmp_path, "smr.range(1)", env=environment).communicate()[1]
