import shlex
import subprocess
import sys
from pathlib import Path

import botocore.session
import pytest
import ray
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support import ROOT
from vistaray.jobs import cli


@pytest.fixture(scope="module")
def config():
    """With Ray's defaults filled in, since some of those are unsafe."""
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


def test_it_fits_rays_schema_and_ec2s(config):
    validate_config(config)
    ec2 = botocore.session.get_session().get_service_model("ec2")
    assert config["provider"].keys() == {"type", "region", "cache_stopped_nodes"}
    for kind in config["available_node_types"].values():
        node = kind["node_config"]
        validate_parameters(
            node | {"MinCount": 1, "MaxCount": 1}, ec2.operation_model("RunInstances").input_shape
        )
        assert node["InstanceType"] in ec2.shape_for("InstanceType").enum
    assert all((ROOT / path).exists() for path in config["file_mounts"].values())


def test_it_is_pinned_closed_and_scales_from_zero(config):
    kinds, stack = config["available_node_types"], (ROOT / "cluster/aws.yaml").read_text()
    pinned = next(
        line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("ray==")
    )
    for image in (config["docker"]["image"], kinds["gpu"]["docker"]["worker_image"]):
        assert image.startswith(f"rayproject/ray:{pinned[5:]}-py311")
    assert config["auth_mode"] == "token" and kinds["gpu"]["min_workers"] == 0
    assert "0.0.0.0" not in str(config) + stack and "ray-wheels/latest" not in str(config)
    for kind in kinds.values():
        assert (
            kind["node_config"]["SecurityGroupIds"]
            and kind["node_config"]["IamInstanceProfile"]["Name"] in stack
        )


def test_only_gpu_nodes_get_the_card_the_nvme_and_cuda(config):
    gpu = config["available_node_types"]["gpu"]
    options = gpu["docker"]["worker_run_options"]
    disk, scratch = next(o for o in options if o.startswith("-v "))[3:].split(":")
    assert {"--gpus all", f"-e TMPDIR={scratch}", "-e RAY_TMPDIR=/tmp"} <= set(options)
    assert disk in gpu["initialization_commands"][-1]
    assert "CPU_TORCH_INDEX" not in str(gpu["worker_setup_commands"])
    for commands in (config["head_setup_commands"], config["worker_setup_commands"]):
        cpu_torch, the_rest = commands
        assert [the_rest] == gpu["worker_setup_commands"]
        unedited = subprocess.run(
            ["/bin/bash", "-c", cpu_torch], env={"PATH": "/nowhere"}, capture_output=True, text=True
        )
        assert unedited.returncode and "CPU_TORCH_INDEX: fill it in" in unedited.stderr


def test_the_rayjob_names_what_its_autoscaler_can_start():
    job = yaml.safe_load((ROOT / "cluster/rayjob.yaml").read_text())["spec"]
    cpus = gpus = 0
    for group in job["rayClusterSpec"]["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        cpus += group["maxReplicas"] * limits["cpu"]
        gpus += group["maxReplicas"] * limits.get("nvidia.com/gpu", 0)
    _, arguments, _ = cli._app().parse_args(shlex.split(job["entrypoint"])[3:], exit_on_error=False)
    assert (arguments.kwargs["cluster_cpus"], arguments.kwargs["cluster_gpus"]) == (cpus, gpus)
    assert job["rayClusterSpec"]["rayVersion"] == ray.__version__


def test_the_stack_passes_cloudformations_linter():
    done = subprocess.run(
        [Path(sys.executable).with_name("cfn-lint"), ROOT / "cluster/aws.yaml"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
