"""`shardmr cat` and `shardmr split` on the photo shards, as a share of the speed of copying them with cat."""

import os
import shutil
import statistics
import subprocess
import sys
import time

import inputs
from run import arguments


def main() -> None:
    args = arguments(__doc__).parse_args()
    source, out = inputs.photo_shards(args.photos, args.scratch / "photos"), args.scratch / "ours"

    def seconds(line: str) -> float:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()
        started = time.perf_counter()
        subprocess.run(line, shell=True, check=True, cwd=source)
        return time.perf_counter() - started

    for shard in source.glob("*.tar"):
        shard.read_bytes()  # into the page cache
    for name, rest in {"cat": f"> {out}/all.tar", "split": f"-s 2e8 -o {out}/part"}.items():
        lines = f"cat *.tar > {out}/all.tar", f"{sys.executable} -m shardmr {name} -q *.tar {rest}"
        pairs = [list(map(seconds, lines)) for _ in range(args.pairs)]
        plain, ours = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{name:6} {statistics.median(a / b for a, b in pairs):.2f} of cat's speed: {ours:.2f} s against {plain:.2f} s"
        )


if __name__ == "__main__":
    main()
