"""Each of Ray's private names still does what `runtime/ray_private.py` takes it to do."""

import os
import re
from pathlib import Path

import psutil
import pytest
import ray
from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get
from ray.util import placement_group, placement_group_table

from tests.support import ROOT, wait_for
from vistaray import InputError
from vistaray.pipelines.runtime import ray_private
from vistaray.pipelines.runtime.session import root_cause

pytestmark = pytest.mark.usefixtures("ray_session")


def test_no_other_file_names_one():
    private = re.compile(r"\bray(\.\w+)*\._\w|ray\.train\.v2|_temp_dir")
    sources = [path for part in ("jobs", "pipelines") for path in (ROOT / part).rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["ray_private.py"]


def test_a_local_start_is_on_loopback_in_our_folder_without_a_dashboard():
    assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
    logs = Path(ray_private.logs_folder())
    assert logs.parents[1].name.startswith("vr") and (logs / "raylet.out").exists()
    assert not (logs / "dashboard.log").exists()


def test_the_cpus_allowed_are_this_machines():
    assert 1 <= ray_private.cpus_allowed() <= os.cpu_count()
    assert ray.cluster_resources()["CPU"] <= len(psutil.Process().cpu_affinity())


def test_a_request_for_nodes_reaches_the_autoscaler_until_it_is_withdrawn():
    def asked_for():
        if is_autoscaler_v2():
            return str(get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands)
        return str(_internal_kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL))

    request = ray_private.NodeRequest("test")
    request.send([{"unicorn": 1}])
    wait_for(lambda: "unicorn" in asked_for(), 30)
    request.withdraw()
    wait_for(lambda: "unicorn" not in asked_for(), 30)


def test_ray_data_can_be_told_to_scale_within_its_limits():
    from ray.data._internal import cluster_autoscaler

    chosen = {cluster_autoscaler.CLUSTER_AUTOSCALER_ENV_KEY: "V2"}
    assert chosen == ray_private.DATA_SCALES_WITHIN_LIMITS
    assert cluster_autoscaler.ClusterAutoscalerVersion("V2")  # `test_scaling.py` shows the effect


def test_the_trainer_lacks_only_the_helper_that_needs_a_dashboard(tmp_path):
    from ray.train import RunConfig

    trainer = ray_private.trainer_class(sets_up_torch=False)(
        lambda: None, run_config=RunConfig("test", str(tmp_path))
    )
    ours, rays = (
        {type(callback).__name__ for callback in kind._create_default_callbacks(trainer)}
        for kind in type(trainer).__mro__[:2]
    )
    assert rays - ours == {"PlacementGroupCleanerCallback"}


def test_a_reservation_is_removed_by_its_id():
    group = placement_group([{"CPU": 0.01}])
    ray_private.remove_reservation(group.id.hex())
    assert placement_group_table(group)["state"] == "REMOVED"


def test_our_error_is_found_inside_those_of_core_and_train():
    from ray.train import WorkerGroupError

    def fail():
        raise InputError("ours")

    with pytest.raises(ray.exceptions.RayTaskError) as caught:
        ray.get(ray.remote(num_cpus=0)(fail).remote())
    for wrapped in (caught.value, WorkerGroupError("failed", {0: caught.value})):
        assert type(root_cause(wrapped)) is InputError
