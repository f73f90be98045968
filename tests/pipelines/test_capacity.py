import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from vistaray import InputError
from vistaray.pipelines.features.pool import _pool
from vistaray.pipelines.runtime.capacity import Compute, Node, Share, capacity_of, startable_nodes
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.scaling import covering

HEAD = [Node(0, 0)]


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """Our own cluster file, where `ray up` leaves it, with some keys changed."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def nodes(**changes):
        config = yaml.safe_load((ROOT / "cluster.yaml").read_text()) | changes
        (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))
        return startable_nodes()

    return nodes


def test_an_empty_cluster_offers_what_its_autoscaler_can_start(shipped):
    capacity = capacity_of(HEAD, shipped(), Compute(), fixed=False)
    assert (capacity.cpus, capacity.gpus, capacity.machines) == (4 * 8 + 8 * 16, 4, 13)
    assert capacity.share(2, None) == Share(cpus=1, gpus=1)
    with pytest.raises(InputError, match="5 GPU"):
        capacity.share(5, None)


def test_limits_hold(shipped):
    few = capacity_of(HEAD, shipped(max_workers=5), Compute(), fixed=False)
    assert (few.cpus, few.gpus) == (4 * 8 + 16, 4)
    chosen = capacity_of(HEAD, shipped(), Compute(cluster_cpus=20, cluster_gpus=1), fixed=False)
    assert (chosen.cpus, chosen.gpus) == (20, 1)


def test_no_gpus_means_no_gpu_nodes_either(shipped):
    capacity = capacity_of(HEAD, shipped(), Compute(gpus_per_worker=0), fixed=False)
    assert (capacity.cpus, capacity.gpus) == (8 * 16, 0)
    assert capacity.share(2, 0) == Share(cpus=8, gpus=0)


@pytest.mark.parametrize(
    ("compute", "cpus", "gpus"),
    [
        (Compute(cluster_cpus=64, cluster_gpus=4), 64, 4),
        (Compute(workers=3), 3, 0),
        (Compute(workers=2, gpus_per_worker=1), 2, 2),
        (Compute(runs=8, gpus_per_worker=0.25), 8, 2),
    ],
)
def test_options_say_what_can_start_where_nothing_else_does(compute, cpus, gpus):
    capacity = capacity_of(HEAD, [], compute, fixed=False)
    assert (capacity.cpus, capacity.gpus) == (cpus, gpus) and capacity.machines > 1


@pytest.mark.parametrize("compute", [Compute(), Compute(gpus_per_worker=0)])
def test_an_empty_cluster_with_no_hint_is_an_error(compute):
    with pytest.raises(InputError, match="--cluster-cpus"):
        capacity_of(HEAD, [], compute, fixed=False)


shares = st.lists(st.builds(Share, st.sampled_from([0, 0.5, 1, 8]), st.sampled_from([0, 0.25, 1])))


@given(shares, shares)
def test_two_stages_ask_for_the_larger_need_and_not_the_sum(one, other):
    both = covering(one, other)
    for kind in ("cpus", "gpus"):
        first, second, asked = (sum(getattr(s, kind) for s in part) for part in (one, other, both))
        assert asked == max(first, second)


def test_a_pool_keeps_to_cluster_gpus_given_alone():
    def most_actors(compute):
        capacity = capacity_of([Node(32, 8)], [], compute, fixed=False)
        return _pool(Cluster(compute=compute), capacity, chunks=100, threads=1).max_size

    assert most_actors(Compute(cluster_gpus=2)) == 2
    assert most_actors(Compute()) == 100  # it takes in whatever nodes join
