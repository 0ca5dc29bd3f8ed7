import pytest
from support import INLINE, leftovers, make_shards, shard_bytes, upper

import shardmr as smr


class Output:
    def __init__(self, tmp_path, bucket):
        self.folder, self.bucket = tmp_path, bucket
        self.url = f"{bucket.url}/out" if bucket else str(tmp_path / "out")
        self.options = {"storage_options": bucket.options} if bucket else {}
        self.dataset = smr.read(make_shards(tmp_path / "in", [10, 10, 10], 3000)).map(upper)
        self.dataset.write(tmp_path / "undisturbed", **INLINE)

    def rerun_and_compare(self):
        report = self.dataset.write(self.url, version=1, **INLINE, **self.options)
        found = self.bucket.shard_bytes("out") if self.bucket else shard_bytes(self.folder / "out")
        assert found == shard_bytes(self.folder / "undisturbed")
        assert smr.read(self.url, **self.options).count() == report.written == 30
        assert not leftovers(self.folder) and not (self.bucket and self.bucket.open_uploads())
        return report


@pytest.fixture
def on_disk(tmp_path):
    return Output(tmp_path, None)


@pytest.fixture
def on_s3(tmp_path, bucket):
    return Output(tmp_path, bucket)


@pytest.fixture(params=["disk", "s3"])
def output(request):
    return request.getfixturevalue(f"on_{request.param}")
