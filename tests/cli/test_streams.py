"""The stream commands, through a real shell and under their installed names."""

import csv
import gzip
import io
import json
import os
import pty
import subprocess
import sys
import tarfile

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    INLINE,
    captions,
    cli,
    encoded,
    is_gone,
    keys,
    make_shards,
    members_of,
    photo,
    plain,
    read_tars,
    tar_bytes,
    until,
    write_tar,
)

import shardmr as smr
from shardmr.cli import main


@pytest.fixture
def sh(tmp_path):
    """Runs a line in `tmp_path`, where programs that a test writes into bin/ are found first."""
    (tmp_path / "bin").mkdir()
    path = os.pathsep.join([str(tmp_path / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])

    def run(line, status=0, **options):
        environment = {**os.environ, "PATH": path, "TMPDIR": str(tmp_path / "tmp")}
        (tmp_path / "tmp").mkdir(exist_ok=True)
        options = {"stdout": subprocess.PIPE, "stdin": subprocess.DEVNULL, **options}
        done = subprocess.run(
            ["bash", "-c", line], cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True, **options
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return run


def program(tmp_path, name, text):
    (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
    (tmp_path / "bin" / name).chmod(0o755)


def test_the_six_lines_of_tarproc(tmp_path, sh):
    samples = [{"__key__": f"k{n:02d}", "cls": b"%d" % n, "jpg": encoded(photo(seed=n))} for n in range(12)]
    (tmp_path / "train-0000.tgz").write_bytes(gzip.compress(tar_bytes(members_of(samples))))
    program(tmp_path, "gsutil", 'cat "${2#gs://bucket/}"')
    sh("gsutil cat gs://bucket/train-0000.tgz | tarscat -c 10 > small.tar")
    assert read_tars(tmp_path / "small.tar") == samples[:10]
    assert sh("tar2tsv -f cls small.tar").stdout == "__key__\tcls\n" + "".join(f"k{n:02d}\t{n}\n" for n in range(10))

    sh("mkdir -p data/train && tar -xf small.tar -C data/train")
    sh("tar -cf - --sort=name -C data train | tarsplit -s 1e9 -o imagenet_train --maxshards 2")
    assert keys(read_tars(tmp_path / "imagenet_train-000000.tar")) == [f"train/k{n:02d}" for n in range(10)]
    assert sh("tarshow -c 2 small.tar").stdout.count("__key__") == 2

    program(tmp_path, "gm", 'printf small > "$4"')
    run = sh("tarproc -p 5 -c 'ls; gm mogrify -size 256x256 *.jpg -resize 256x256' small.tar > out.tar")
    assert read_tars(tmp_path / "out.tar") == [{**sample, "jpg": b"small"} for sample in samples[:10]]
    assert run.stderr.count("sample.__key__") == 10

    for n in range(3):
        write_tar(tmp_path / f"b/scanned-000{n}.tar", [{"__key__": f"p{n}", "png": b"page %d" % n}])
    program(tmp_path, "run-ocr", 'tr a-z A-Z < "$1" > sample.txt')
    sh("shardmr each -s '{0000..0002}' -- tarproc -p 16 -c 'run-ocr *.png' b/scanned-{}.tar -o b/ocr-{}.tar")
    assert [sample["txt"] for sample in read_tars(*sorted(tmp_path.glob("b/ocr-*")))] == [
        b"PAGE 0",
        b"PAGE 1",
        b"PAGE 2",
    ]


@pytest.mark.parametrize(
    "line", ["tarcat", "tarpcat", "tarsplit", "tarsort", "tar2tsv", "tarfirst", "tarshow", "tarproc -c :"]
)
def test_a_plain_stream_loads_nothing_heavy(tmp_path, sh, line):
    make_shards(tmp_path, [3])
    loaded = {
        row.split("|")[-1].strip()
        for row in sh(f"PYTHONPROFILEIMPORTTIME=1 {line} < in-000.tar > out").stderr.splitlines()
    }
    assert "shardmr" in loaded and not loaded & {"dask", "distributed", "torch", "numpy", "PIL", "fsspec"}


def test_cat_counts_skips_shuffles_and_takes_lists(tmp_path, sh):
    make_shards(tmp_path, [5, 5, 5])
    (tmp_path / "list").write_text("in-001.tar\r\n\r\nin-002.tar \r\n", "utf-16")
    sh(
        "tarcat in-000.tar -T list -s 3 -c 9 -o a.tgz; tarcats 'in-*.tar' --shuffle 20 > b.tar; tarpcat -p 2 -T list -o c.tar"
    )
    assert read_tars(tmp_path / "a.tgz") == captions(range(3, 12))
    assert keys(captions(range(15))) == sorted(shuffled := keys(read_tars(tmp_path / "b.tar"))) != shuffled
    assert sorted(keys(read_tars(tmp_path / "c.tar"))) == keys(captions(range(5, 15)))
    assert "never run" in sh("echo 'pipe:touch ran' > list; tarcat -T list", 1).stderr
    assert "overwrite" in sh("tarcat -c 1 in-000.tar -o in-000.tar", 1).stderr
    sh("mkfifo fifo; cat fifo > d.tar & tarcat in-000.tar -o fifo; wait; test -p fifo")
    assert read_tars(tmp_path / "d.tar") == captions(range(5))


def test_a_closed_pipe_is_quiet_and_a_terminal_gets_no_tar(tmp_path, sh):
    make_shards(tmp_path, [3000], 1000)
    for line in ("tarcat", "tarsort", "tar2tsv", "tarshow", "tarproc -c :"):
        assert not sh(f"set -o pipefail; {line} in-000.tar | head -c 1 > out").stderr
    ours, theirs = pty.openpty()
    assert "terminal" in sh("tarcat in-000.tar", 1, stdout=theirs).stderr
    assert "terminal" in sh("tarshow", 1, stdin=theirs).stderr
    for descriptor in (ours, theirs):
        os.close(descriptor)


def test_a_failed_command_leaves_nothing_that_reads_as_whole_and_salvage_keeps_what_is(tmp_path, sh):
    make_shards(tmp_path, [6, 2])
    assert "--salvage" in sh("head -c 9000 in-000.tar > cut.tar; tarcat in-001.tar cut.tar > bad.tar", 1).stderr
    sh("! tar -tf bad.tar && ! tarcat bad.tar -o out.tar && test ! -e out.tar")
    with pytest.raises(tarfile.ReadError):
        read_tars(tmp_path / "bad.tar")
    assert "Kept 3 whole" in sh("cat cut.tar | tarcat --salvage - in-001.tar > out.tar").stderr
    assert read_tars(tmp_path / "out.tar") == captions([0, 1, 2, 6, 7])


def test_memory_does_not_grow_with_a_stream(tmp_path, sh):
    code = "import os, sys; print(os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)"
    program(
        tmp_path,
        "peak",
        f'exec {sys.executable} -c "{code}" "$@"',
    )
    peaks = []
    for count in (40_000, 240_000):
        with smr.TarWriter(tmp_path / "in.tar") as writer:
            for n in range(count):
                writer.write({"__key__": f"{n * 7919 % count:020d}", "cls": b"1"})
        peaks.append(int(sh("cat in.tar | peak tarcat -o out.tar").stdout))
    assert peaks[1] < peaks[0] + 10_000


def test_a_stray_file_is_noticed_however_long_ago_its_sample_passed(tmp_path):
    with smr.TarWriter(tmp_path / "a.tar") as writer:
        for n in range(70_000):
            writer.write({"__key__": str(n), "cls": b""})
        with pytest.raises(smr.ShardmrError, match="returns with other fields"):
            writer.write({"__key__": "5", "txt": b""})


@pytest.mark.parametrize("flag", ["", "-z"])
def test_split_fills_shards_up_to_their_size_on_disk(tmp_path, sh, flag):
    samples = [{"__key__": f"k{n}", "bin": os.urandom(300) + bytes(1000)} for n in range(600)]
    write_tar(tmp_path / "in.tar", samples)
    sh(f"tarsplit in.tar {flag} -s 61440 -o 'my out/x' --start 5 -C 'echo {{basename}} >> log; test -s {{shard}}'")
    shards = sorted(tmp_path.glob("my out/*"))
    assert read_tars(*shards) == samples and [shard.name for shard in shards] == (tmp_path / "log").read_text().split()
    assert shards[0].name == f"x-000005.{'tgz' if flag else 'tar'}"
    assert all(55_000 < shard.stat().st_size <= 61_440 for shard in shards[:-1])
    assert "more samples" in sh("tarsplit in.tar -n 1e2 --maxshards 2 -o 'y{shard:02d}.tar'").stderr
    assert [len(read_tars(shard)) for shard in sorted(tmp_path.glob("y*"))] == [100, 100]
    assert "overwrite" in sh("tarsplit y01.tar -o 'y%02d.tar'", 1).stderr


def test_sort_repairs_a_stream_and_orders_by_a_field(tmp_path, sh):
    members = members_of(captions([10, 2, 1]))
    (tmp_path / "in.tar").write_bytes(tar_bytes(members[::2] + members[1::2]))
    assert "shardmr sort" in sh("cat in.tar | tarcat > out.tar", 1).stderr
    for flags, order in {"": [1, 2, 10], "-s cls": [1, 10, 2], "-s cls -S int": [1, 2, 10]}.items():
        sh(f"cat in.tar | tarsort {flags} > out.tar")
        assert read_tars(tmp_path / "out.tar") == captions(order)
    write_tar(tmp_path / "new.tar", [{"__key__": "s00002", "cls": b"7"}, {"__key__": "s00001", "json": b"{}"}])
    assert "--update" in sh("tarsort in.tar new.tar -o out.tar", 1).stderr
    sh("tarsort in.tar new.tar --update -o out.tar")
    assert [sorted(sample)[1:] for sample in read_tars(tmp_path / "out.tar")] == [
        ["cls", "json", "txt"],
        ["cls"],
        ["cls", "txt"],
    ]
    assert '"s00010"' in sh("tarsort in.tar -s txt -S float -o out.tar", 1).stderr


def test_create_reads_a_plan_and_checks_its_paths_first(tmp_path, sh):
    sh("mkdir files; printf one > 'files/a b.jpg'; printf two > 'files/pipe:touch ran'")
    (tmp_path / "plan.csv").write_text("@JPG ;cls;txt\r\na b.jpg;007;NA\r\n\r\npipe:touch ran;1;é\r\n", "utf-16")
    sh("tarcreate plan.csv -C files > a.tar; tsv2tar -C files -k 'k{record:02d}' -o b.tar < plan.csv")
    assert read_tars(tmp_path / "b.tar") == [
        {"__key__": "k00", "jpg": b"one", "cls": b"007", "txt": b"NA"},
        {"__key__": "k01", "jpg": b"two", "cls": b"1", "txt": "é".encode()},
    ]
    run = sh("tarcreate plan.csv", 1)
    assert not run.stdout and "2 rows" in run.stderr and "a b.jpg" in run.stderr and not (tmp_path / "ran").exists()


def test_tables_are_escaped_and_safe(tmp_path, sh):
    texts = ["a\tb\nc\\", "=cmd()", "-5", " @x"]
    write_tar(tmp_path / "a.tar", [{"__key__": f"k{n}", "txt": text.encode()} for n, text in enumerate(texts)])
    assert sh("tar2tsv -f 'cls;txt' --nokey --noheader -c 2 a.tar").stdout == "a\\tb\\nc\\\\\n=cmd()\n"
    rows = csv.DictReader(io.StringIO(sh("tar2tsv --csv a.tar").stdout))
    assert [row["txt"] for row in rows] == [texts[0], "'=cmd()", "-5", "' @x"]
    assert "has txt" in sh("tar2tsv -f text a.tar", 1).stderr


def test_first_prints_a_match_or_fails(tmp_path, sh):
    make_shards(tmp_path, [9])
    assert sh("""tarfirst -f txt -S 'int(_["cls"]) > 3' in-000.tar""").stdout == "caption 4"
    assert sh("""tarfirst --decode -S '_["cls"] == 5' in-000.tar""").stdout == "s00005\n"
    assert "--decode" in sh("""tarfirst -S '_["cls"] == 5' in-000.tar""", 1).stderr


def test_contact_sheets_show_images_and_escape_labels(tmp_path, sh):
    write_tar(
        tmp_path / "a.tar",
        [{"__key__": "a", "jpg": encoded(photo()), "txt": b"<b>\x1b"}, {"__key__": "b", "jpg": b"?"}],
    )
    assert "\x1b" not in sh("tarshow a.tar; tarshow a.tar --sheet s.png; tarshow a.tar --sheet s.html").stdout
    page = (tmp_path / "s.html").read_text()
    assert page.count("<figure") == 2 and "&lt;b&gt;" in page and "cannot be decoded" in page
    assert len(Image.open(tmp_path / "s.png").getcolors(10**6)) > 1000


def test_proc_tells_dropping_from_failing(tmp_path, sh):
    make_shards(tmp_path, [4])
    command = "-c 'case $(cat sample.cls) in 1) exit 77;; 2) echo oops; exit 3;; esac' in-000.tar -o out.tar"
    error = sh(f"tarproc {command}", 1).stderr
    assert (
        all(word in error for word in ("s00002", "in-000.tar", "status 3: oops"))
        and not (tmp_path / "out.tar").exists()
    )
    for mode, kept in {"skip": [0, 3], "ignore": [0, 2, 3]}.items():
        sh(f"tarproc -e {mode} {command}")
        assert read_tars(tmp_path / "out.tar") == captions(kept)
    assert "timed out" in sh("tarproc -c 'sleep 100' --timeout 0.2 in-000.tar -o out.tar", 1).stderr
    (tmp_path / "script").write_text("for n in a b; do mkdir $n; cp x.txt $n; done")
    sh("tarproc -s script -b x -S --count 1 in-000.tar -o out.tar")
    assert keys(read_tars(tmp_path / "out.tar")) == ["s00000/a", "s00000/b"] and not os.listdir(tmp_path / "tmp")


def test_proc_over_many_shards_is_a_job(tmp_path, sh):
    make_shards(tmp_path / "in", [3, 3])
    line = "tarproc -c 'case $(cat sample.cls) in 1) exit 77;; 2) false;; 4) sleep 100;; esac' -e skip --timeout 5 in -o out"
    assert "6 read = 3 written + 1 filtered + 2 failed" in sh(line).stdout
    assert sorted(keys(smr.read(tmp_path / "out/.shardmr/failed"))) == ["s00002", "s00004"]
    assert "0 shards run" in sh(line).stdout


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=20),
    st.sampled_from(["$(touch x)", "`x`;", "a b", "-rf", "*", "..", "\n"]),
)
def test_keys_and_field_names_are_only_data(key, field):
    sample = {"__key__": key, field: b"x"}
    assert plain(smr.from_items([sample]).shell("test $(ls -Aq | wc -l) = 2")) == [sample]


def test_a_field_cannot_lead_out_of_the_folder(tmp_path):
    with pytest.raises(smr.ShardmrError, match="Rename"):
        smr.from_items([{"x/../../y": b""}]).shell(":").write(tmp_path, **INLINE)


def test_each_retries_logs_and_lists_failures(tmp_path, sh, client):
    line = "'echo value {}; test {} != bad && { test -e {}.seen || ! touch {}.seen; }'"
    run = sh(f"shardmr each -s '{{a,b c,bad}}' --retries 1 --scheduler {client.scheduler.address} -- {line}", 1)
    assert "1 of 3 commands failed" in run.stderr and "bad: exited with status 1" in run.stderr
    assert (tmp_path / "shardmr-logs/b%20c.log").read_text().count("value b c") == 2


@pytest.mark.filterwarnings("ignore")
def test_wids_and_dali_indexes_point_at_the_samples(tmp_path, sh, monkeypatch):
    import wids

    make_shards(tmp_path / "in", [3, 4])
    sh("shardmr index in --wids index.json --dali dali")
    assert json.loads((tmp_path / "index.json").read_text())["shardlist"][1]["url"] == "in/in-001.tar"
    opened = wids.ShardListDataset(str(tmp_path / "index.json"), cache_dir=str(tmp_path / "tmp"))
    assert (len(opened), opened[5]["__key__"], opened[5][".txt"]) == (7, "s00005", "caption 5")
    head, *lines = (tmp_path / "dali/in-001.idx").read_text().splitlines()
    field, offset, size, name = lines[2].split()[4:]
    assert (head, field, name) == ("v1.2 4", "txt", "s00005.txt")
    assert (tmp_path / "in/in-001.tar").read_bytes()[int(offset) :][: int(size)] == b"caption 5"
    assert "compressed" in sh("gzip in/in-000.tar; shardmr index in --wids index.json", 1).stderr


def test_every_command_has_an_example_and_completes(sh):
    names = [
        line.split(",")[1]
        for line in sh("_SHARDMR_COMPLETE=bash_complete COMP_WORDS='shardmr ' COMP_CWORD=1 shardmr").stdout.split()
    ]
    helps = [CliRunner().invoke(main, [name, "--help"]) for name in names]
    assert len(names) > 20 and all(shown.exit_code == 0 and "Example" in shown.stdout for shown in helps)
    script = (
        'eval "$(shardmr completion bash)"; COMP_WORDS=(shardmr cat --sal); COMP_CWORD=2; _shardmr_completion shardmr'
    )
    assert sh(f"{script}; echo $COMPREPLY").stdout == "--salvage\n"


def test_each_takes_values_as_data_in_any_quotes(tmp_path):
    value = "a  '$(touch ran)\""
    cli("each", "-s", value, "--scheduler", "inline", "--", """printf '%s|' {} "<{}>" '[{}]' > out""", cwd=tmp_path)
    assert (tmp_path / "out").read_text() == f"{value}|<{value}>|[{value}]|" and not (tmp_path / "ran").exists()


def test_stopping_each_stops_its_commands(tmp_path):
    line = [sys.executable, "-m", "shardmr", "each", "-s", "a", "--", "echo $$ > p; mv p pid; exec sleep 100"]
    with subprocess.Popen(line, cwd=tmp_path) as process:
        until((tmp_path / "pid").exists)
        process.terminate()
    until(lambda: is_gone(int((tmp_path / "pid").read_text())), 10)


def test_a_title_above_a_plan_is_passed_over(tmp_path, sh):
    sh(
        "printf x > a.jpg; printf 'My photos,2024\\n@jpg,cls\\na.jpg,1\\n' | tarcreate -o a.tar; tar2tsv a.tar -f jpg -o a.tsv"
    )
    assert (tmp_path / "a.tsv").read_text() == "__key__\tjpg\n000000000\tx\n"
