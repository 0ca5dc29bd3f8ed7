"""Input pipelines: the experiment of tf.data's performance guide, windows, AUTOTUNE, and the cost of a profile.

python benchmarks/pipelines.py [guide windows autotune profile] [--timelines FOLDER]
"""

import argparse
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import inputs
from distributed import Client, LocalCluster
from workloads import upper

import shardmr as smr


def seconds(run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def drain(dataset) -> float:
    return seconds(lambda: sum(1 for _ in dataset))


def source(_):
    time.sleep(0.03)
    for number in range(50):
        time.sleep(0.015)
        yield number


def slow_map(value):
    time.sleep(0.001 + 0.0001 * getattr(value, "size", 1))
    return value


def second_map(value):
    time.sleep(0.0001)
    return value


def guide(args) -> None:
    def naive():
        return smr.range(2).interleave(source, 1).map(slow_map).batch(50).map(second_map).unbatch()

    def optimised():
        batches = smr.range(2).interleave(source, 2, smr.AUTOTUNE).batch(50).map(slow_map, smr.AUTOTUNE).cache()
        return batches.map(second_map, smr.AUTOTUNE).prefetch(smr.AUTOTUNE).unbatch()

    def train(dataset):
        for _ in range(5):
            assert sum(time.sleep(0.01) or 1 for _ in dataset) == 100

    pairs = [[seconds(lambda make=make: train(make())) for make in (naive, optimised)] for _ in range(args.pairs)]
    slow, fast = map(statistics.median, zip(*pairs, strict=True))
    print(f"guide     {statistics.median(a / b for a, b in pairs):.2f}x: naive {slow:.1f} s, optimised {fast:.1f} s")
    for make in (naive, optimised) if args.timelines else ():
        with smr.profile() as profile:
            train(make())
        profile.save(args.timelines / f"{make.__name__}.svg")
        print(profile)


def stage(value):
    time.sleep(0.02)
    return value


def windows(args) -> None:
    numbers = smr.range(600, samples_per_shard=10)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=3, threads_per_worker=1, **loopback) as cluster, Client(cluster):
        staged = numbers.window(1).map(stage).map(stage).map(stage)
        ratio = statistics.median(drain(staged) / drain(numbers.map(stage)) for _ in range(args.pairs))
    print(f"windows   three equal stages on three workers take {ratio:.2f} times one stage alone")


def spin(value):
    return sum(n * n for n in range(40_000)) and value


def autotune(args) -> None:
    cases = {
        "latency-bound, threads": (smr.range(30_000), stage, False, (16, 64, 128, 256, 512)),
        "CPU-bound, threads": (smr.range(1500), spin, False, (1, 2, 4, 8)),
        "CPU-bound, processes": (smr.range(3000), spin, True, (1, 2, 4, 8)),
    }
    for name, (numbers, fn, processes, fixed) in cases.items():
        settings = [smr.AUTOTUNE, *fixed]
        runs = [[drain(numbers.map(fn, calls, processes=processes)) for calls in settings] for _ in range(args.pairs)]
        tuned, *others = map(statistics.median, zip(*runs, strict=True))
        print(
            f"autotune  {name}: {tuned / min(others):.2f} times the best fixed setting, {fixed[others.index(min(others))]}"
        )


def profile(args) -> None:
    dataset = smr.read(inputs.text_shards(Path(tempfile.gettempdir(), "shardmr-benchmarks", "text"))).map(upper)

    def job():
        with tempfile.TemporaryDirectory() as out:
            return seconds(lambda: dataset.write(out, progress=False))

    def within(context, run):
        with context:
            return run()

    for name, run in {"a loop": lambda: drain(dataset), "a job": job}.items():
        ratios = [within(smr.profile(), run) / within(nullcontext(), run) for _ in range(2 * args.pairs + 1)]
        print(f"profile   {name} over the text workload takes {statistics.median(ratios):.3f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["guide", "windows", "autotune", "profile"])
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--timelines", type=Path, help="a folder for the guide's two timelines")
    given = parser.parse_args()
    for part in given.parts:
        globals()[part](given)
