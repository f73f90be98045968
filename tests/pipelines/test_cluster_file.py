import subprocess
import sys
from pathlib import Path

import botocore.session
import pytest
import yaml
from botocore.validate import validate_parameters
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support import ROOT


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


def test_the_stack_passes_cloudformations_linter():
    done = subprocess.run(
        [Path(sys.executable).with_name("cfn-lint"), ROOT / "cluster/aws.yaml"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
