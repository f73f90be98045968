"""A real two-node Ray cluster on loopback, for `test_cluster_job.py`. Run it as a `Dashboard` says.

Each node has one CPU and a TMPDIR of its own. Each line on stdin replaces the second node.
"""

import os
import socket
import sys
from pathlib import Path

from ray._private.utils import write_ray_address
from ray.cluster_utils import Cluster

home, port = Path.home(), int(sys.argv[1])
cluster = Cluster()


def add_node(name, **options):
    (home / name / "ray").mkdir(parents=True)
    os.environ["TMPDIR"] = str(home / name)
    # Any other Ray on this machine holds the usual port of the agent that starts jobs.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        agent = probe.getsockname()[1]
    return cluster.add_node(num_cpus=1, dashboard_agent_listen_port=agent, **options)


add_node("head", include_dashboard=True, dashboard_port=port, temp_dir=sys.argv[2])
# As `ray start` does. Without it, a job is sent to whichever Ray on this machine is found first.
write_ray_address(cluster.address, sys.argv[2])
second = add_node("node-0")
for number, _ in enumerate(sys.stdin, 1):
    cluster.remove_node(second, allow_graceful=False)
    second = add_node(f"node-{number}", temp_dir=f"{sys.argv[2]}/{number}")
