"""DMAN's training steps on MIRFLICKR's tags and links, with synthetic features of the real
sizes."""

import tempfile
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import plain
from benchmarks.harness import Setting, agree, ratio, side, timed
from vistaray.models.devices import CPU
from vistaray.models.dman.config import PAPER, DmanConfig
from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.task import DmanTask
from vistaray.models.learner import Learner
from vistaray.models.ranks import Ranks
from vistaray.pipelines.inputs import targets
from vistaray.pipelines.inputs.tables import Reading, label_names, read_rows
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.recipes.dman import links
from vistaray.pipelines.runtime.process import environment

PAPER_STEPS = 8  # of the 105 in an epoch, which all cost the same
WARM_UP_STEPS = 15  # until the heap has grown to its working size


def _task(setting: Setting, config: DmanConfig) -> DmanTask:
    torch.set_flush_denormal(True)
    rows = read_rows(setting.table("mirflickr"), recipe_named("dman").roles.to_train(Reading()))
    sides, rng = np.array([row.split for row in rows]), np.random.default_rng(0)
    tags, labels = targets.common_tags(rows, 1000), label_names(rows)
    trained, held = links.divide(
        links.from_table(setting.options("mirflickr")["links"], rows, Reading()), sides, 0
    )
    paper = config.embedder == "paper"
    sizes = {
        "regions": (2048, 49, 512) if paper else (2048, 144, 384),
        "whole": (2048, 768),
        "meanings": (1000, 768),
    }
    features = {
        name: rng.random(size, np.float32).astype(np.float16) for name, size in sizes.items()
    }
    shape = Shape(tags, labels, 512, 0, 0) if paper else Shape(tags, labels, 384, 768, 768)
    lists = targets.tag_numbers(rows, tags), targets.label_numbers(rows, labels)
    splits = {name: np.flatnonzero(sides == name) for name in ("train", "valid")}
    data = SocialPhotos(shape, np.arange(len(rows)) % 2048, *lists, trained, held, splits, features)
    return DmanTask(config, data, CPU, Ranks.current())


def _paper(setting: Setting, ours: bool) -> tuple[float, float]:
    """The seconds, and the first batch's loss without dropout."""
    task = _task(setting, DmanConfig(**PAPER))
    torch.manual_seed(0)
    if ours:
        step: Any = lambda batch, learner=Learner(task): learner.step(batch, 0, 100)  # noqa: B008, E731
    else:
        optimizer = torch.optim.SGD(
            task.build().embedder.parameters(), task.config.lr, momentum=0.9
        )
        step = lambda batch: plain.dman_step(task, optimizer, batch)  # noqa: E731
    first, network = task.batches(0)[0], task.network.eval()
    loss = float((task.loss(network, first) if ours else plain.dman_loss(task, first)).detach())
    network.train()
    step(first)
    return timed(lambda: [*map(step, task.batches(1)[:PAPER_STEPS])])[0], loss


def _rank(rank: int, workers: int, setting: Setting, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meet", world_size=workers, rank=rank)
    task = _task(setting, DmanConfig(batch_size=128, dropout=0))
    loss = float(Learner(task).step(task.batches(0)[0], 0, 100))
    learner = Learner(task := _task(setting, DmanConfig(batch_size=64 * workers)))
    for batch in task.batches(1)[:WARM_UP_STEPS]:
        learner.step(batch, 1, 100)
    seconds = min(
        timed(lambda: [learner.step(batch, 1, 100) for batch in task.batches(0)])[0]
        for _ in range(3)
    )
    if rank == 0:
        np.save(f"{folder}/result.npy", [seconds, loss])
    dist.destroy_process_group()


def _ddp(setting: Setting, workers: int) -> Any:
    with tempfile.TemporaryDirectory() as folder, environment({"GLOO_SOCKET_IFNAME": "lo"}):
        torch.multiprocessing.spawn(_rank, (workers, setting, folder), workers)
        return np.load(f"{folder}/result.npy")


def run(setting: Setting) -> None:
    ours, theirs = side(_paper, setting, True), side(_paper, setting, False)
    agree(np.isclose(ours.value[1], theirs.value[1], rtol=1e-5), "DMAN's loss")
    ratio(f"DMAN paper, {PAPER_STEPS} steps, against five passes", ours, theirs, 3)
    two, one = side(_ddp, setting, 2), side(_ddp, setting, 1)
    agree(np.isclose(two.value[1], one.value[1], rtol=1e-5), "the loss with two workers")
    ratio("DMAN default, an epoch, two workers against one", two, one, 1.7)
