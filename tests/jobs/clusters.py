"""Real Ray clusters on loopback, and submitting jobs to them."""

import json
import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import urllib3
import yaml
from huggingface_hub.constants import HF_HOME

from tests.support import answers, free_port, running

RAY = Path(sys.executable).with_name("ray")
TOKEN = "a-token-for-this-test"
HEAD = "f" * 51 + "00000"  # the id that Ray's stand-in provider expects
STORE_BYTES = 200_000_000  # each node's object store


class Dashboard:
    """The way in to a cluster, whose processes all have a scratch HOME."""

    def __init__(self, home, **variables):
        home.mkdir()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.headers = {"Authorization": f"Bearer {TOKEN}"}
        self.env = os.environ | variables
        self.env |= {
            "HOME": str(home),
            "HF_HOME": HF_HOME,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        # Without this file, Ray asks the cloud metadata addresses where it runs.
        self.cluster_file = home / "ray_bootstrap_config.yaml"
        self.cluster_file.write_text("{}")

    def wait_until_up(self):
        answers(f"{self.url}/api/jobs/", headers=self.headers)

    def submission(self, *words, program=("-m", "vistaray"), upload=None):
        submit = [RAY, "job", "submit", "--address", self.url]
        submit += ["--working-dir", "."] if upload else []
        entry = [sys.executable, *program, *words, "--json"]
        return running([*submit, "--", *entry], cwd=upload, env=self.env)

    def submit(self, *words, status=0, **options):
        with self.submission(*words, **options) as job:
            return result_of(job, status)

    def workers(self):
        """The CPUs and GPUs of each node but the head."""
        reply = urllib3.request("GET", f"{self.url}/api/v0/nodes", headers=self.headers).json()
        nodes = [node for node in reply["data"]["result"]["result"] if not node["is_head_node"]]
        totals = [node["resources_total"] for node in nodes]
        return sorted((total.get("CPU", 0), total.get("GPU", 0)) for total in totals)


def result_of(job, status=0):
    """The JSON that a submitted job printed, and under "log" all that it printed."""
    assert job.wait(500) == status, job.log()
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in job.log()
    printed = [line for line in job.log().splitlines() if line.startswith("{")]
    assert printed, job.log()
    return json.loads(printed[-1]) | {"log": job.log()}


def _autoscaler_file(kinds, gcs_port):
    types = {
        name: {
            "resources": resources | {"object_store_memory": STORE_BYTES},
            "max_workers": most,
            "node_config": {},
        }
        for name, (resources, most) in kinds.items()
    }
    types["ray.head.default"] = {"resources": {"CPU": 0}, "max_workers": 0, "node_config": {}}
    unused_lists = [f"{who}setup_commands" for who in ("", "head_", "worker_")]
    unused_lists += ["head_start_ray_commands", "worker_start_ray_commands"]
    unused_lists += ["initialization_commands", "cluster_synced_files"]
    return {
        "cluster_name": "scaling",
        "max_workers": sum(most for _, most in kinds.values()),
        # Named as an external one, as Ray's wheel lacks the defaults that its own name reads.
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{gcs_port}",
            "head_node_id": HEAD,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": types,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 30,
        **{name: [] for name in unused_lists},
        **{name: {} for name in ("auth", "docker", "file_mounts")},
    }


@contextmanager
def scaling_cluster(home, kinds, says_what_can_start=True, **variables):
    """A head without CPUs under Ray's own autoscaler, whose nodes are processes on this machine.

    `kinds` gives each type of worker its resources and its most nodes. `ray up` leaves those in a
    file on the head; KubeRay does not.
    """
    dashboard, gcs_port = Dashboard(home, **variables), free_port()
    file = dashboard.cluster_file if says_what_can_start else home / "elsewhere.yaml"
    file.write_text(yaml.safe_dump(_autoscaler_file(kinds, gcs_port)))
    start = [RAY, "start", "--head", "--block", "--num-cpus", 0, "--autoscaling-config", file]
    start += ["--port", gcs_port, "--dashboard-port", dashboard.port]
    start += ["--dashboard-agent-listen-port", free_port(), "--ray-client-server-port", free_port()]
    start += ["--min-worker-port", 0, "--max-worker-port", 0, "--object-store-memory", STORE_BYTES]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_files:
        env = dashboard.env | {
            "RAY_TMPDIR": ray_files,
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        with running(start, env=env):
            dashboard.wait_until_up()
            yield dashboard
