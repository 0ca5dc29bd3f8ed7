import gc
import logging
import os
import shutil
import threading
import uuid

import pytest
from hypothesis import HealthCheck, settings
from servers import WebServer, plain_cluster, serving
from support import ROOT

# No library may go looking for credentials at a cloud's metadata address, or for a proxy.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # which asks Google for a bucket's kind, whatever the endpoint
    HF_HUB_DISABLE_TELEMETRY="1",
    no_proxy="127.0.0.1",
)
# Tests share the cores, so the idle threads of PyTorch and NumPy must sleep and not spin.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A fifth of the life of a short process goes on looking for cycles among the objects of Dask and PyTorch: over and
# over while it imports them, and again as it exits.
SITECUSTOMIZE = """
import atexit, gc, os
if "TESTS_STOCK_COLLECTOR" not in os.environ:
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
"""
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def child_interpreters(tmp_path_factory):
    """Every process that a test starts imports this checkout, and spends little time collecting garbage."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{ROOT}", prepend=os.pathsep)
        yield


@pytest.fixture
def stock_collector(monkeypatch):
    """For a test of how a process exits."""
    monkeypatch.setenv("TESTS_STOCK_COLLECTOR", "1")


@pytest.fixture
def support_in_scripts(monkeypatch):
    """Lets the scripts that a test starts import `support`."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["SHARDMR_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["SHARDMR_KEY"] = str(tmp_path_factory.mktemp("keys") / "key.pem")


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with plain_cluster(tmp_path_factory.mktemp("cluster"), 2, is_full=True) as client:
        yield client


@pytest.fixture
def client(shared_cluster):
    shared_cluster.wait_for_workers(2, timeout=120)
    return shared_cluster


@pytest.fixture
def web(tmp_path):
    with serving(WebServer(tmp_path)) as server:
        yield server


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        import boto3

        self.name = f"bucket-{uuid.uuid4().hex}"
        self.url, self.options = f"s3://{self.name}", {"endpoint_url": endpoint}
        self.boto = boto3.client("s3", endpoint_url=endpoint)
        self.boto.create_bucket(Bucket=self.name)

    def names(self, prefix=""):
        return [item["Key"] for item in self.boto.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])]

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.boto.put_object(
                    Bucket=self.name, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes()
                )

    def shard_bytes(self, prefix):
        names = [name for name in self.names(f"{prefix}/") if ".shardmr" not in name]
        return {
            name.rpartition("/")[2]: self.boto.get_object(Bucket=self.name, Key=name)["Body"].read() for name in names
        }

    def open_uploads(self):
        return self.boto.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(s3_endpoint):
    return Bucket(s3_endpoint)


@pytest.fixture
def webdav(tmp_path):
    """The host and port of a server on `tmp_path`, for the user "reader" with the password "open-sesame"."""
    from cheroot.wsgi import Server
    from wsgidav.wsgidav_app import WsgiDAVApp

    config = {
        "provider_mapping": {"/": str(tmp_path)},
        "simple_dc": {"user_mapping": {"*": {"reader": {"password": "open-sesame"}}}},
        "http_authenticator": {"accept_basic": True, "accept_digest": False, "default_to_digest": False},
        "logging": {"enable": False},
        "verbose": 0,
    }
    server = Server(("127.0.0.1", 0), WsgiDAVApp(config), shutdown_timeout=0.1)
    server.prepare()
    threading.Thread(target=server.serve, daemon=True).start()
    yield f"127.0.0.1:{server.bind_addr[1]}"
    server.stop()


@pytest.fixture
def limit(monkeypatch):
    import shardmr

    return lambda name, value: monkeypatch.setattr(shardmr.limits, name, value)


@pytest.fixture
def page():
    """A tab of Chromium that can reach only loopback. An error in its scripts fails the test."""
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[only_loopback])
        tab, errors = browser.new_page(), []
        tab.set_default_timeout(60_000)
        tab.on("pageerror", lambda error: errors.append(error))
        yield tab
        browser.close()
    assert not errors
