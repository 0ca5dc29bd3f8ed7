import io
import json
import os
import pty
import subprocess
import sys

import soundfile
from click.testing import CliRunner
from support import INLINE, cli, make_shards, write_tar

import shardmr as smr
from shardmr.cli import main


def test_check_lists_everything_that_is_wrong(tmp_path, client):
    out = tmp_path / "out"
    smr.read(make_shards(tmp_path / "in", [3] * 6)).write(out, **INLINE)
    assert "OK: checked 6 shards (6 against commit records) and 18 samples" in cli("check", out).stdout
    stamp = (out / "in-000.tar").stat().st_mtime_ns
    (out / "in-000.tar").write_bytes((out / "in-000.tar").read_bytes().replace(b"caption 1", b"caption X"))
    os.utime(out / "in-000.tar", ns=(stamp, stamp))
    os.truncate(out / "in-001.tar", 2048)
    (out / "in-002.tar").unlink()
    (out / ".shardmr" / "in-003.tar.json").unlink()
    (out / ".shardmr" / "in-004.tar.json").write_text("{")
    (out / "page.tar").write_text("<html>")
    run = cli("check", out, tmp_path / "absent.tar", "--json", "--scheduler", client.scheduler.address, status=1)
    problems = json.loads(run.stdout)["problems"]
    expected = {"in-000": "does not match", "in-001": "truncated", "in-002": "missing", "in-003": "lost its commit"}
    expected |= {"in-004": "damaged commit", "page.tar": "not a tar", "absent.tar": "not found"}
    assert len(problems) == len(expected)
    assert all(any(name in line and words in line for line in problems) for name, words in expected.items())


def test_check_can_decode_every_field(tmp_path):
    path = write_tar(tmp_path / "a.tar", [{"__key__": "good", "json": b"1"}, {"__key__": "bad", "jpg": b"?"}])
    cli("check", path, "--scheduler", "inline")
    assert 'sample "bad": Field "jpg"' in cli("check", path, "--decode", status=1).stdout


def test_decoding_without_the_extra_is_an_error(tmp_path, monkeypatch):
    soundfile.write(sound := io.BytesIO(), [0.0] * 800, 8000, format="WAV")
    write_tar(tmp_path / "a.tar", [{"__key__": "a", "wav": sound.getvalue()}])
    monkeypatch.setitem(sys.modules, "soundfile", None)
    run = CliRunner().invoke(main, ["check", "--decode", str(tmp_path), "--client", "inline"])
    assert run.exit_code == 1 and '"audio" extra' in run.output


def test_nothing_that_a_command_prints_steers_the_terminal(tmp_path):
    write_tar(tmp_path / "a.tar", [{"__key__": "a\x1b[31m", "txt": "b\x1b[2J\x9b".encode()}])
    for line in (
        ["tsv", "--csv", "a.tar"],
        ["tsv", "a.tar"],
        ["show", "a.tar"],
        ["each", "--dry-run", "-s", "\x1b[2J", "ls {}"],
    ):
        ours, terminal = pty.openpty()
        subprocess.run([sys.executable, "-m", "shardmr", *line], stdout=terminal, cwd=tmp_path, check=True)
        shown = os.read(ours, 10_000).decode()
        os.close(ours), os.close(terminal)
        assert "[2J" in shown and not {"\x1b", "\x9b"} & set(shown)
