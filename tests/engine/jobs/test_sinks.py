import json

from support import make_shards

import shardmr as smr
from shardmr.engine.jobs.driver import Driver
from shardmr.engine.jobs.sinks import Written
from shardmr.engine.tasks.options import Options
from shardmr.formats.tar.writer import digest_of
from shardmr.ops.per_sample import Map


class JsonLines:
    suffix = ".jsonl"

    def is_file(self, name):
        return name.endswith(self.suffix)

    def encoder(self):
        return Map(json.dumps)

    def write(self, encoded, file, part, spent):
        file.write(data := "".join(f"{line}\n" for line in encoded).encode())
        return Written(len(data), digest_of([data]), [])


def test_another_sink_gets_a_jobs_names_commits_and_reruns(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [2, 1])).decode()
    for to_run in (2, 0):
        driver = Driver(*dataset._pipeline(), tmp_path / "out", Options("inline", progress=False), JsonLines())
        driver.open()
        driver.run()
        assert (len(driver.to_run), driver.ledger.written) == (to_run, 3)
    assert [json.loads(line)["cls"] for line in (tmp_path / "out/in-000.jsonl").read_text().splitlines()] == [0, 1]
