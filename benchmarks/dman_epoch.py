"""DMAN's training steps on MIRFLICKR's tags and links, with synthetic features of the real
sizes."""

import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import plain
from benchmarks.harness import Setting, agree, ratio, side, timed
from vistaray.models.devices import CPU
from vistaray.models.dman.config import PAPER, DmanConfig
from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.task import DmanTask, Step
from vistaray.models.learner import Learner
from vistaray.models.ranks import Ranks
from vistaray.pipelines.inputs import targets
from vistaray.pipelines.inputs.tables import Reading, label_names, read_rows
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.recipes.dman import links
from vistaray.pipelines.recipes.dman.truth import number_labels
from vistaray.pipelines.runtime.process import environment, own_process

PAPER_STEPS = 8  # of about a hundred in an epoch, which all cost the same
WARM_UP_STEPS = 15  # until the heap has grown to its working size
DISTINCT_PHOTOS = 2048  # far more than a cache holds
TAGS = 1000
PAPER_SIZES = {"regions": (DISTINCT_PHOTOS, 49, 512)}
DEFAULT_SIZES = {
    "regions": (DISTINCT_PHOTOS, 144, 384),
    "whole": (DISTINCT_PHOTOS, 768),
    "meanings": (TAGS, 768),
}


def _task(setting: Setting, config: DmanConfig, sizes: dict[str, tuple[int, ...]]) -> DmanTask:
    torch.set_flush_denormal(True)
    rows = read_rows(setting.table("mirflickr"), recipe_named("dman").roles.to_train(Reading()))
    sides = np.array([row.split for row in rows])
    tags = targets.common_tags(rows, TAGS)
    labels = label_names(rows)
    label_numbers, _ = number_labels(rows, labels)
    groups = links.from_table(setting.options("mirflickr")["links"], rows, Reading())
    trained_links, held_out = links.divide(groups, sides, 0)
    rng = np.random.default_rng(0)
    features = {
        name: rng.random(size, np.float32).astype(np.float16) for name, size in sizes.items()
    }
    widths = [sizes.get(name, (0,))[-1] for name in ("regions", "whole", "meanings")]
    data = SocialPhotos(
        shape=Shape(tags, labels, *widths),
        photos=np.arange(len(rows)) % DISTINCT_PHOTOS,
        tags=targets.tag_numbers(rows, tags),
        labels=label_numbers,
        links=trained_links,
        held_out=held_out,
        splits={name: np.flatnonzero(sides == name) for name in ("train", "valid")},
        features=features,
    )
    return DmanTask(config, data, CPU, Ranks.current())


def _default_task(setting: Setting, **settings: float) -> DmanTask:
    """Synthetic features say nothing of the links, so a trial would leave those out."""
    return _task(setting, DmanConfig(weigh_links=False, **settings), DEFAULT_SIZES)


def _seconds(step: Callable[[Step], object], batches: list[Step]) -> float:
    return timed(lambda: [step(batch) for batch in batches])[0]


def _paper(setting: Setting, ours: bool) -> tuple[float, float]:
    """The seconds, and the first batch's loss without dropout."""
    task = _task(setting, DmanConfig(**PAPER), PAPER_SIZES)
    torch.manual_seed(0)
    if ours:
        step = partial(Learner(task).step, number=0, total=100)
    else:
        weights = task.build().embedder.parameters()
        step = partial(plain.dman_step, task, torch.optim.SGD(weights, task.config.lr, 0.9))
    first = task.batches(0)[0]
    network = task.network.eval()
    loss = task.loss(network, first) if ours else plain.dman_loss(task, first)
    network.train()
    step(first)
    return _seconds(step, task.batches(1)[:PAPER_STEPS]), float(loss.detach())


def _rank(rank: int, workers: int, setting: Setting, folder: str) -> None:
    own_process()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=workers, rank=rank)
    task = _default_task(setting, batch_size=128, dropout=0)
    loss = float(Learner(task).step(task.batches(0)[0], 0, 100))

    task = _default_task(setting, batch_size=64 * workers)
    step = partial(Learner(task).step, number=1, total=100)
    _seconds(step, task.batches(1)[:WARM_UP_STEPS])
    seconds = min(_seconds(step, task.batches(0)) for _ in range(3))
    if rank == 0:
        np.save(f"{folder}/result.npy", [seconds, loss])
    dist.destroy_process_group()


def _ddp(setting: Setting, workers: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder, environment({"GLOO_SOCKET_IFNAME": "lo"}):
        torch.multiprocessing.spawn(_rank, (workers, setting, folder), workers)
        return np.load(f"{folder}/result.npy")


def run(setting: Setting) -> None:
    ours = side(_paper, setting, True)
    theirs = side(_paper, setting, False)
    agree(np.isclose(ours.value[1], theirs.value[1], rtol=1e-5), "DMAN's loss")
    ratio(f"DMAN paper, {PAPER_STEPS} steps, against five passes", ours, theirs, 3)

    two = side(_ddp, setting, 2)
    one = side(_ddp, setting, 1)
    agree(np.isclose(two.value[1], one.value[1], rtol=1e-5), "the loss with two workers")
    ratio("DMAN default, an epoch, two workers against one", two, one, 1.7)
