"""Ray Data's random_shuffle from tar to tar: `python with_ray.py shuffle INPUT OUTPUT`. Needs `pip install "ray[data]"`.

At start Ray asks cloud metadata addresses where it is, unless its home has a bootstrap file. So it gets a scratch home.
"""

import os
import sys
import tempfile
from pathlib import Path


def shuffle(source, out):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", AWS_EC2_METADATA_DISABLED="true")
        import ray

        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        shards = sorted(map(str, Path(source).glob("*.tar")))
        ray.data.read_webdataset(shards, decoder=None).random_shuffle(seed=0).write_webdataset(out, encoder=None)
        ray.shutdown()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
