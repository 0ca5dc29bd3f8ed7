import json
import re

import pytest
from support import captions, cli, encoded, make_shards, photo, read_tars

import shardmr as smr


def test_pack_resize_and_info(tmp_path):
    for number in range(5):
        (tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / "ab"[number % 2] / f"{number}.JPEG").write_bytes(encoded(photo()))
    assert "5 written" in cli("pack", "photos", "-o", "packed", "-n", 2, cwd=tmp_path).stdout
    assert "3 shards run" in cli("resize", "packed", "-o", "small", "--size", "20x30", cwd=tmp_path).stdout
    assert {image.shape for image, _ in smr.read(tmp_path / "small").decode().to_tuple("jpg cls")} == {(20, 30, 3)}
    assert re.search(r"3 shards, 5 samples(?s:.*)jpg +in 100%", cli("info", "small", cwd=tmp_path).stdout)
    assert json.loads(cli("info", "small/*.tar", "--json", cwd=tmp_path).stdout)["samples"] == 5


def test_map_runs_a_function_from_a_file_that_imports_its_neighbour(tmp_path):
    make_shards(tmp_path / "in", [2, 2])
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "words.py").write_text("WORD = 'hello'")
    (tmp_path / "code" / "my-fn.py").write_text("from words import WORD\ndef greet(s):\n    return {**s, 'txt': WORD}")
    cli("map", "in", "-o", "out", "--fn", "code/my-fn.py:greet", cwd=tmp_path)
    assert read_tars(tmp_path / "out") == [{**sample, "txt": b"hello"} for sample in captions(range(4))]


def test_a_job_reads_stdin(tmp_path):
    (tmp_path / "f.py").write_text("def f(s):\n    return s")
    data = (make_shards(tmp_path / "in", [3]) / "in-000.tar").read_bytes()
    cli("map", "-", "-o", "out", "--fn", "f.py:f", cwd=tmp_path, input=data, text=False)
    assert read_tars(tmp_path / "out") == captions(range(3))


@pytest.mark.parametrize(
    ("source", "out", "fn", "words"),
    [
        ("absent.tar", "out", "f.py:same", "absent.tar: not found"),
        ("cut.tar", "out", "f.py:same", "cut.tar is truncated"),
        ("in/*.tgz", "out", "f.py:same", "matches no file"),
        ("in", "in", "f.py:same", "same file as an input"),
        ("in", "out", "f.py:fail", 'failed on sample "s00000"'),
        ("in", "out", "f.py:absent", "It defines: same, fail"),
        ("in", "out", "g.py:same", "does not exist"),
    ],
)
def test_bad_input_gives_one_message_a_failing_status_and_no_shard(tmp_path, source, out, fn, words):
    (tmp_path / "cut.tar").write_bytes((make_shards(tmp_path / "in", [3]) / "in-000.tar").read_bytes()[:3000])
    (tmp_path / "f.py").write_text("def same(s):\n    return s\ndef fail(s):\n    raise ValueError")
    assert words in cli("map", source, "-o", out, "--fn", fn, cwd=tmp_path, status=1).stderr
    assert not list(tmp_path.glob("out/*.tar"))


def test_verbose_shows_the_traceback_in_the_users_function(tmp_path):
    make_shards(tmp_path / "in", [1])
    (tmp_path / "f.py").write_text("def fail(s):\n    raise ValueError('why')")
    run = cli("map", "in", "-o", "out", "--fn", "f.py:fail", "--verbose", cwd=tmp_path, status=1)
    assert 'f.py", line 2, in fail' in run.stderr


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    first, last = re.search(
        r"Loss went from ([\d.]+) to (\d+\.\d+)", cli("demo", "--steps", 150, cwd=tmp_path).stdout
    ).groups()
    assert float(last) < float(first) / 2
    assert not list(tmp_path.iterdir())


def test_the_demo_takes_a_flat_folder_of_images(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.png").write_bytes(encoded(photo(seed=number), "PNG"))
    assert "6 read = 6 written" in cli("demo", "--images", tmp_path, "--steps", 3).stdout
