"""The workloads on Ray Data. Needs `pip install "ray[data]"`.

At start Ray asks cloud metadata addresses where it is, unless its home has a bootstrap file. So it gets a scratch home.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from workloads import augment, shards, shrink, upper


def resize(dataset, out):
    dataset.map(shrink).write_webdataset(out, encoder=None)


def text(dataset, out):
    dataset.map(upper).write_webdataset(out, encoder=None)


def shuffle(dataset, out):
    dataset.random_shuffle(seed=0).write_webdataset(out, encoder=None)


def load(dataset, _):
    pairs = dataset.map(lambda sample: dict(zip(("image", "label"), augment(sample), strict=True)))
    print(sum(len(batch["label"]) for batch in pairs.iter_batches(batch_size=64, local_shuffle_buffer_size=1000)))


@contextmanager
def started(**resources):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        path = os.pathsep.join([str(Path(__file__).absolute().parent), os.environ.get("PYTHONPATH", "")])
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", AWS_EC2_METADATA_DISABLED="true", PYTHONPATH=path)
        import ray

        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False, **resources)
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
        ray.shutdown()


if __name__ == "__main__":
    with started() as ray:
        globals()[sys.argv[1]](ray.data.read_webdataset(shards(sys.argv[2]), decoder=None), sys.argv[3])
