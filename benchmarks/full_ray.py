"""A local Ray with its dashboard, which the documented way of tuning needs, kept on this
machine."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from huggingface_hub.constants import HF_HOME

from vistaray.pipelines.runtime import ray_private
from vistaray.pipelines.runtime.process import environment


@contextmanager
def full_ray(logical_cpus: int) -> Iterator[None]:
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Finding this file, the dashboard does not ask the cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "HF_HOME": HF_HOME,
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_DATA_USE_DATASOURCE_V2": "0",  # Ray Data's quicker reader
            "RAY_BACKEND_LOG_LEVEL": "fatal",
        }
        with environment(variables), ray_private.on_loopback():
            ray_private.init_in(
                home,
                address="local",
                num_cpus=logical_cpus,
                include_dashboard=True,
                log_to_driver=False,
            )
            try:
                yield
            finally:
                ray.shutdown()
