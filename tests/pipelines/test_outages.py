"""Real servers, behind a relay that drops connections for a while."""

import os
import select
import socket
import socketserver
import sys
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from mlflow import MlflowClient

from tests.support import ROOT, answers, free_port, running
from vistaray.pipelines import storage
from vistaray.pipelines.registry.tracking import Tracker


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as server:
            peers = {self.request: server, server: self.request}
            while data := (ready := select.select([*peers], [], [])[0][0]).recv(1 << 16):
                if self.server.to_drop:
                    self.server.to_drop -= 1
                    return
                peers[ready].sendall(data)


@contextmanager
def relay_to(url):
    """It drops as many of the next requests as `to_drop` says."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads, relay.target = True, ("127.0.0.1", urlsplit(url).port)
        relay.to_drop, relay.url = 0, f"http://127.0.0.1:{relay.server_address[1]}"
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        relay.shutdown()


def test_a_short_s3_outage_is_ridden_out(bucket, monkeypatch):
    with relay_to(os.environ["AWS_ENDPOINT_URL"]) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
        relay.to_drop = 2
        storage.write_bytes(f"{bucket}/file", b"kept")
        assert storage.read_bytes(f"{bucket}/file") == b"kept" and not relay.to_drop


def test_a_short_mlflow_outage_is_ridden_out_and_a_long_one_postpones_curves(
    bucket, tmp_path, monkeypatch
):
    url = f"http://127.0.0.1:{(port := free_port())}"
    history = [{"epoch": epoch, "train_loss": 1 / epoch} for epoch in (1, 2)]
    with (
        running([sys.executable, ROOT / "cluster/mlflow_server.py", bucket, tmp_path, port]),
        relay_to(url) as relay,
    ):
        answers(f"{url}/health")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", relay.url)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        relay.to_drop = 3
        run = Tracker(bucket).start("run", {}, {})
        relay.to_drop = 3
        run.log_curves(history[:1])
        assert not relay.to_drop

        relay.to_drop = 1000
        run.log_curves(history, patient=True)
        assert relay.to_drop < 1000 and run.epochs_logged == 1
        relay.to_drop = 0
        run.log_curves(history)
        logged = MlflowClient(url).get_metric_history(run.id, "train_loss")
        assert sorted((point.step, point.value) for point in logged) == [(1, 1), (2, 0.5)]
