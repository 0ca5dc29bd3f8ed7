"""A submitted script. It runs beside the scheduler, the one process that outlasts both the laptop and the workers."""

import base64
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from shardmr.common import cleanup
from shardmr.storage.backends.errors import scrub

PARENT_VARIABLE = "SHARDMR_SCRIPT"
_LOG_BYTES = 2**20
_GRACE_SECONDS = 30.0
_SECRET_FLAG = re.compile("secret|token$|passw|auth|credential|[a-z][-_]?key$|storage.options", re.IGNORECASE)


class Script:
    def __init__(
        self, scheduler: Any, name: str, files: dict[str, str], arguments: list[str], cwd: str, settings: dict[str, str]
    ) -> None:
        self.id, self._name, self._started = uuid.uuid4().hex[:12], name, time.time()
        self._folder, self._is_cancelled = cleanup.temporary_folder(), False
        for path, content in files.items():
            os.makedirs(os.path.dirname(path := f"{self._folder}/code/{path}"), exist_ok=True)
            with open(path, "wb") as file:
                file.write(base64.b64decode(content))
        ours = {**settings, "SHARDMR_CLUSTER": scheduler.address, PARENT_VARIABLE: self.id, "PYTHONUNBUFFERED": "1"}
        with open(f"{self._folder}/log", "wb", buffering=0) as log:
            if not os.path.isdir(cwd):
                log.write(os.fsencode(f"shardmr: {cwd} is not on {os.uname().nodename}; running in {os.getcwd()}\n"))
            self._process = subprocess.Popen(
                [sys.executable, f"{self._folder}/code/{name}", *arguments], cwd=cwd if os.path.isdir(cwd) else None,
                env={**_tls_settings(scheduler.security), **os.environ, **ours}, stdin=subprocess.DEVNULL, stdout=log,
                stderr=log, start_new_session=True,
            )  # fmt: skip
        self._arguments, self._ended = _shown(arguments), 0.0
        threading.Thread(target=self._wait, name="shardmr-script", daemon=True).start()

    def _wait(self) -> None:
        self._process.wait()
        self._ended = time.time()

    def view(self) -> dict[str, Any]:
        status = self._process.poll()
        state = (
            "running" if status is None else "done" if status == 0 else "cancelled" if self._is_cancelled else "failed"
        )
        code = 128 - status if status and status < 0 else status
        error = f"It exited with status {code}. `shardmr logs {self.id}` shows why." if state == "failed" else None
        found = {"id": self.id, "kind": "script", "name": self._name, "started": self._started}
        found |= {"arguments": self._arguments, "seconds": (self._ended or time.time()) - self._started}
        return {**found, "state": state, "status": code, "error": error}

    def logs(self, start: int) -> dict[str, Any]:
        view = self.view()  # first, so that a script that has ended has written all
        with open(f"{self._folder}/log", "rb") as log:
            return {**view, "data": base64.b64encode(os.pread(log.fileno(), _LOG_BYTES, start)).decode()}

    def cancel(self) -> None:
        if self._process.poll() is not None:
            return
        self._is_cancelled = True
        self._signal(signal.SIGTERM)
        timer = threading.Timer(_GRACE_SECONDS, self._signal, [signal.SIGKILL])
        timer.daemon = True
        timer.start()

    def close(self) -> None:
        self._signal(signal.SIGTERM)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _signal(self, number: int) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def _shown(arguments: list[str]) -> str:
    """As a command line, without the secrets in URLs or after flags that are named like one."""
    words = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, equals, _ = word.partition("=")
        if _SECRET_FLAG.search(before) and before.startswith("-") and "=" not in before:
            words.append("***")
        else:
            words.append(
                f"{flag}=***" if equals and _SECRET_FLAG.search(flag) and "/" not in flag else shlex.quote(scrub(word))
            )
    return " ".join(words)


def _tls_settings(security: Any) -> dict[str, str]:
    """For a scheduler that got its certificates as flags: the script connects with those, unless it has a client's."""
    found = {
        "CA_FILE": security.tls_ca_file,
        "CLIENT__CERT": security.tls_client_cert or security.tls_scheduler_cert,
        "CLIENT__KEY": security.tls_client_key if security.tls_client_cert else security.tls_scheduler_key,
    }
    return {
        f"DASK_DISTRIBUTED__COMM__TLS__{name}": value if "\n" in value else os.path.abspath(value)
        for name, value in found.items()
        if value
    }
