"""Naming a cluster, the checks before a job, and the launch files."""

import importlib.metadata
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import dask.config
import pytest
import yaml
from servers import plain_cluster, running
from support import INLINE, ROOT, cli, make_shards, run_script, shard_bytes, until, upper

import shardmr as smr

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
WORKER = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard", "--no-nanny", "--nthreads", 1]


def test_a_script_finds_its_cluster_in_the_environment(tmp_path, client):
    (tmp_path / "scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    script = "print(smr.distributed_map_unordered(os.getpid, [()])[0], os.getpid())"
    (tmp_path / "c.yaml").write_text("address: scheduler.json")
    for value in (client.scheduler.address, "scheduler.json", "c.yaml", "inline"):
        worker, own = map(int, run_script(tmp_path, script, env={**os.environ, "SHARDMR_CLUSTER": value})[0].split())
        assert worker == own if value == "inline" else worker in client.run(os.getpid).values()


def test_an_adaptive_cluster_from_a_file_starts_empty_and_grows(tmp_path):
    spec = {"class": "distributed.LocalCluster", "options": {"n_workers": 0, "threads_per_worker": 1, **LOOPBACK}}
    (tmp_path / "c.yaml").write_text(
        yaml.safe_dump({**spec, "adapt": {"minimum": 0, "maximum": 2, "interval": "200ms"}})
    )
    quiet = {**os.environ, "DASK_LOGGING__DISTRIBUTED": "critical"}  # Dask may log tracebacks as it retires a worker
    shards = make_shards(tmp_path / "in", [3] * 4)
    run = cli("shuffle", shards, "-o", tmp_path / "out", "--cluster", tmp_path / "c.yaml", env=quiet)
    assert "waiting for a worker" in run.stderr and "12 written" in run.stdout


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[", "Cannot read"),
        ("cores: 3", "c.yaml has the key cores"),
        ("address:", "c.yaml must have a value for either class or address"),
        ("address: tcp://127.0.0.1:1\ndask: foo", "c.yaml, dask must be a mapping"),
        ("class: dask_kubernetes.operator.KubeCluster", '"kubernetes" extra'),
    ],
)
def test_a_wrong_cluster_file_is_explained(tmp_path, monkeypatch, text, reason):
    monkeypatch.setitem(sys.modules, "dask_kubernetes", None)
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(smr.ShardmrError, match=reason):
        smr.distributed_map_unordered(print, [1], client=tmp_path / "c.yaml")


def test_an_address_that_is_no_schedulers_is_refused_and_nothing_hangs(client):
    page = client.dashboard_link
    reasons = {
        "tcp://127.0.0.1": "missing port",
        page: "web page",
        page.replace("http", "tcp").removesuffix("/status"): "does not answer as a scheduler",
    }
    for address, reason in reasons.items():
        with dask.config.set({"distributed.comm.timeouts.connect": 0.5}), pytest.raises(smr.ShardmrError, match=reason):
            smr.distributed_map_unordered(print, [1], client=address)


def test_losing_the_scheduler_is_one_clear_error_wherever_it_is_met(tmp_path):
    def stuck(sample):
        (tmp_path / "busy").touch()
        time.sleep(200)

    dataset = smr.read(make_shards(tmp_path / "in", [1]))
    with dask.config.set({"distributed.comm.timeouts.connect": 3}), plain_cluster(tmp_path, 1) as client:
        working = dataset.map(stuck).submit(tmp_path / "a", client=client)
        waiting = dataset.map_batches(list, 1, gpus=1).submit(tmp_path / "b", client=client)
        until((tmp_path / "busy").exists)
        os.kill(client.run_on_scheduler(os.getpid), signal.SIGKILL)
        for call in (working.result, waiting.result, lambda: dataset.write(tmp_path / "c", client=client)):
            with pytest.raises(smr.ShardmrError, match="connection to the Dask scheduler is lost"):
                call()
    assert smr.attach(tmp_path / "a").status().state == "failed"


def test_a_frozen_worker_holds_up_only_its_own_shards(tmp_path):
    def written():
        return len(list((tmp_path / "out").glob("*.tar")))

    dataset = smr.from_items([{"cls": n} for n in range(400)], samples_per_shard=1)
    with plain_cluster(tmp_path, 2) as client:
        frozen, _ = client.run(os.getpid).values()
        job = dataset.submit(tmp_path / "out", client=client)
        until(lambda: written() > 5)
        os.kill(frozen, signal.SIGSTOP)
        until(lambda: written() > 200)
        os.kill(frozen, signal.SIGCONT)
        assert job.result().written == 400


def test_what_workers_lack_is_found_before_any_task(tmp_path):
    dataset = smr.read(make_shards(tmp_path / "in", [2]))
    with plain_cluster(tmp_path, 1) as client:
        for change, reason in {
            "m.__version__ = '0.0.1'": "shardmr 0.0.1",
            "s.modules['shardmr'] = None": "cannot import shardmr",
        }.items():
            client.run(exec, f"import sys as s, shardmr as m; s.kept = m, m.__version__; {change}", {})
            with pytest.raises(smr.ShardmrError, match=reason):
                dataset.write(tmp_path / "out", client=client)
            client.run(exec, "import sys as s; s.modules['shardmr'], s.kept[0].__version__ = s.kept", {})
        with open(tmp_path / "in/in-000.tar") as file, pytest.raises(smr.ShardmrError, match="cannot reach"):
            os.dup2(file.fileno(), 900)  # a name that only this process has
            try:
                smr.read("/proc/self/fd/900").write(tmp_path / "other", client=client)
            finally:
                os.close(900)
        client.retire_workers(list(client.nthreads()), close_workers=True)
        with pytest.raises(smr.ShardmrError, match="worker_timeout"):
            dataset.write(tmp_path / "out", client=client, worker_timeout=0.3)
        job = dataset.submit(tmp_path / "out", client=client)
        with running("dask", "worker", client.scheduler.address, *WORKER, cwd=tmp_path):
            assert job.result().written == 2


def test_tls_works_through_dasks_settings_also_for_a_submitted_script(tmp_path, page):
    from distributed import Security

    security = Security.temporary()
    for name, text in {
        "ca.pem": security.tls_ca_file,
        "client.pem": security.tls_client_cert,
        "client.key": security.tls_client_key,
    }.items():
        (tmp_path / name).write_text(text)
    flags = [
        "--tls-ca-file",
        "ca.pem",
        "--tls-cert",
        "client.pem",
        "--tls-key",
        "client.key",
        "--protocol",
        "tls",
        "--scheduler-file",
        "s.json",
    ]
    smr.read(make_shards(tmp_path / "in", [3])).map(upper).write(tmp_path / "expected", **INLINE)
    (tmp_path / "job.py").write_text(
        "import shardmr\nshardmr.read('in').map(lambda s: {**s, 'txt': s['txt'].upper()}).write('out')"
    )
    with (
        running("dask", "scheduler", *WORKER[:5], "--port", 0, *flags, cwd=tmp_path),
        running("dask", "worker", *WORKER, *flags, cwd=tmp_path),
    ):
        until(lambda: (tmp_path / "s.json").exists() and (tmp_path / "s.json").read_text().endswith("}"))
        address = json.loads((tmp_path / "s.json").read_text())["address"]
        (tmp_path / "c.yaml").write_text((ROOT / "cluster/tls.yaml").read_text().replace("tls://head:8786", address))
        assert "TLS" in cli("jobs", "--scheduler", address, status=1).stderr.upper()
        cli("submit", "job.py", "--cluster", "c.yaml", cwd=tmp_path)
        page.goto(smr.attach(tmp_path / "out").dashboard_link.replace("/status", "/shardmr"))
        assert "1 / 1" in page.locator("section", has_text="job.py").locator("section:has(.state.done)").inner_text()
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "expected")


def test_the_kubernetes_files_fit_the_operators_schemas():
    import jsonschema

    def strict(schema):
        """Kubernetes drops a field that it does not know, in silence."""
        if not isinstance(schema, dict):
            return schema
        inner = {name: strict(value) for name, value in schema.items()}
        if (
            isinstance(schema.get("type"), str)
            and "properties" in schema
            and not schema.get("x-kubernetes-preserve-unknown-fields")
        ):
            inner.setdefault("additionalProperties", False)
        return inner

    files = {file.stem: file for file in importlib.metadata.files("dask-kubernetes") if file.parent.name == "crds"}
    documents = [
        each for path in (ROOT / "cluster/kubernetes").iterdir() for each in yaml.safe_load_all(path.read_text())
    ]
    assert len(documents) == 2
    for document in documents:
        definition = yaml.load(files[document["kind"].lower()].read_text(), yaml.CSafeLoader)["spec"]
        (version,) = definition["versions"]
        assert document["apiVersion"] == f"{definition['group']}/{version['name']}"
        schema = strict(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
        jsonschema.Draft4Validator(schema).validate(document["spec"])
        assert not jsonschema.Draft4Validator(schema).is_valid({**document["spec"], "misspelt": 1})


def test_the_slurm_file_submits_a_batch_script(tmp_path):
    """sbatch here only keeps the script, so no worker comes."""
    for name in ("sbatch", "scancel", "squeue"):
        (tmp_path / name).write_text(f'#!/bin/sh\ncat "$1" >> {tmp_path}/{name}.log 2>/dev/null\necho 1')
        (tmp_path / name).chmod(0o755)
    spec = yaml.safe_load((ROOT / "cluster/slurm.yaml").read_text())
    spec["options"]["scheduler_options"] = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(spec))
    arguments = [make_shards(tmp_path / "in", [1]), "-o", "out", "--cluster", "c.yaml", "--worker-timeout", 3]
    run = cli(
        "resize", *arguments, status=1, cwd=tmp_path, env={**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    )
    assert (
        "waiting for a worker" in run.stderr and "#SBATCH --cpus-per-task=16" in (tmp_path / "sbatch.log").read_text()
    )


def test_a_job_and_a_loader_say_so_when_every_worker_is_paused_and_go_on_after(tmp_path, caplog):
    def pause_at(share, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = share

    with plain_cluster(tmp_path, 1, "--memory-limit", "4GB") as client:
        client.run(pause_at, 0.001)
        until(lambda: all(info["status"] == "paused" for info in client.scheduler_info()["workers"].values()))
        job = smr.read(make_shards(tmp_path / "in", [2])).submit(tmp_path / "out", client=client)
        until(lambda: "paused every worker" in caplog.text)
        caplog.clear()
        with ThreadPoolExecutor() as thread:
            batches = thread.submit(list, smr.range(4).loader(2, workers=client))
            try:
                until(lambda: "paused every worker" in caplog.text)
            finally:
                client.run(pause_at, 0.8)
        assert job.result().written == len(batches.result()) == 2


def test_a_job_whose_workers_have_all_gone_ends_with_an_error(tmp_path):
    def slow(sample):
        (tmp_path / "begun").touch()
        time.sleep(600)

    with plain_cluster(tmp_path, 1) as client:
        job = (
            smr.read(make_shards(tmp_path / "in", [2]))
            .map(slow)
            .submit(tmp_path / "out", client=client, worker_timeout=1)
        )
        until((tmp_path / "begun").exists)
        client.retire_workers(list(client.nthreads()), close_workers=True)
        with pytest.raises(smr.ShardmrError, match="has had no worker for"):
            job.result()
