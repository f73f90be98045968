"""The training loop, on a task whose validation scores follow a script."""

import pytest
import torch

from vistaray import VistarayError
from vistaray.models.config import Config
from vistaray.models.devices import CPU
from vistaray.models.ranks import Ranks
from vistaray.models.task import Task
from vistaray.pipelines.runtime.capacity import Share
from vistaray.pipelines.training import checkpoints, worker
from vistaray.pipelines.training.loop import Loop


class Scripted(Task):
    device = CPU
    ranks = Ranks()

    def __init__(self, losses, patience):
        self.config = Config(epochs=len(losses), patience=patience, min_steps=0)
        self.losses = iter(losses)
        self.weights = []  # after each epoch

    def build(self):
        return torch.nn.Linear(1, 1)

    def one_pass(self, rng, batch_size):
        return [None]

    def loss(self, network, batch):
        return network(torch.ones(1)).sum()

    def validate(self, network):
        self.weights.append(network.weight.item())
        return {"loss": next(self.losses)}

    def finish(self, network):
        pass

    def evaluate(self, network, split):
        raise NotImplementedError


@pytest.mark.parametrize(("patience", "epochs", "best"), [(1, 3, 2), (2, 4, 2), (3, 6, 5)])
def test_it_stops_early_and_keeps_the_best_epoch(patience, epochs, best, tmp_path):
    task = Scripted([3, 2, 2.5, 2.2, 1, 4], patience)
    loop = Loop(task, str(tmp_path))
    state = loop.run()
    assert (len(state.history), state.best_epoch) == (epochs, best)
    assert loop.network.weight.item() == task.weights[best - 1] != task.weights[-1]


def test_running_out_of_memory_names_the_settings_to_change(tmp_path, monkeypatch):
    class TooLarge(Scripted):
        def loss(self, network, batch):
            raise torch.OutOfMemoryError

    task = TooLarge([1], patience=1)
    monkeypatch.setattr(worker, "task_of", lambda plan: task)
    monkeypatch.setattr(worker, "_set_up_process", lambda share: None)
    plan = worker.Plan(task.config, None, str(tmp_path), "job", Share(1, 0.25), local=True)
    message = str(worker.work(plan))
    assert "batch_size=16" in message and "--gpus-per-worker" in message


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        Loop(Scripted([1], patience=1), str(tmp_path)).run()
    with pytest.raises(VistarayError, match="later vistaray"):
        Loop(Scripted([1], patience=1), str(tmp_path))
