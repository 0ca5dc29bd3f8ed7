import json
import os

from support import INLINE, cli, make_shards, write_tar

import shardmr as smr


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
