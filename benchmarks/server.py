"""A model behind `mlflow models serve`, on loopback."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import urllib3


@contextmanager
def served(folder: str) -> Iterator[Callable[[list[dict[str, Any]]], None]]:
    """Yields a function that posts some rows."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def post(rows: list[dict[str, Any]]) -> None:
        body = {"dataframe_records": rows}
        response = urllib3.request("POST", f"{url}/invocations", json=body, timeout=120)
        assert response.status == 200, response.data

    server = subprocess.Popen(
        ["mlflow", "models", "serve", "-m", folder, "--env-manager", "local", "-p", str(port)],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        patience = urllib3.Retry(100, backoff_factor=1, backoff_max=1)
        urllib3.request("GET", f"{url}/ping", retries=patience)
        yield post
    finally:
        os.killpg(server.pid, signal.SIGTERM)
