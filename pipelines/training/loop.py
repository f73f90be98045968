"""The one training loop: every model, one worker or many, inside a sweep or outside."""

import math
import time
from collections.abc import Callable
from typing import TypedDict

import torch
from torch import nn

from vistaray.models.errors import DivergedError, InputError
from vistaray.models.learner import Learner
from vistaray.models.metrics import Scores
from vistaray.models.task import Task
from vistaray.pipelines.training import checkpoints
from vistaray.pipelines.training.checkpoints import State, Tensors

LOOK_EVERY_STEPS = 16  # the only times within an epoch that the host waits for a GPU
REPORT_EVERY_SECONDS = 2.0


class Progress(TypedDict):
    step: int
    steps: int
    history: list[dict[str, float]]  # an entry an epoch


OnProgress = Callable[[Progress], None]


class Loop:
    def __init__(
        self,
        task: Task,
        folder: str,
        on_progress: OnProgress | None = None,
        ranked_by: str | None = None,
    ) -> None:
        """Every rank calls `on_progress`, and all at the same steps. `ranked_by` is a score
        that each epoch must give, even if only a finished model has it."""
        self.task = task
        self.folder = folder
        self.on_progress = on_progress
        self.ranked_by = ranked_by
        self.leads = task.ranks.rank == 0
        self.learner = Learner(task)
        self.network: nn.Module = self.learner.network
        self.steps = len(task.batches(0)) * task.config.epochs if task.iterates else 0
        self.state, saved = checkpoints.load(folder)
        self.best: Tensors = saved.get("best", {})
        if saved:
            self.network.load_state_dict(saved["network"])
            self.learner.load_optimizer_state(saved.get("optimizer", {}))
        self.saved_at = time.monotonic()
        self.reported_at = time.monotonic()

    def run(self) -> State:
        """Train to the end, or carry on from the checkpoint, leaving the best network in place."""
        config = self.task.config
        state = self.state
        self._report()
        while (
            not state.finished
            and state.step < self.steps
            and len(state.history) - state.best_epoch < config.patience
        ):
            self._train_epoch()
            self._validate()
            self._save()
            self._report()
        self.network.eval()
        if not state.finished:
            if self.best:
                self.network.load_state_dict(self.best)
            self.task.finish(self.network)
            state.finished = True
            if self.leads:
                checkpoints.save(self.folder, state, network=self.network.state_dict())
        return state

    def _train_epoch(self) -> None:
        task = self.task
        state = self.state
        batches = task.batches(len(state.history))
        total = torch.full((), state.loss, device=task.device)
        for batch in batches[state.step % len(batches) :]:
            total += self.learner.step(batch, state.step, self.steps)
            state.step += 1
            ends_epoch = state.step % len(batches) == 0
            if state.step % LOOK_EVERY_STEPS == 0 and not ends_epoch:
                state.loss = self._finite(float(total))
                self._save_and_report_if_due()
        state.loss = self._finite(float(total)) / len(batches)

    def _save_and_report_if_due(self) -> None:
        now = time.monotonic()
        save_due = now - self.saved_at > 60 * self.task.config.checkpoint_minutes
        report_due = now - self.reported_at > REPORT_EVERY_SECONDS
        save_due, report_due = self.task.ranks.agree((save_due, report_due))
        if save_due:
            self._save()
        if report_due:
            self._report()

    def _finite(self, loss: float) -> float:
        if not math.isfinite(loss):
            raise DivergedError(
                f"The loss became {loss} by step {self.state.step}. The likely cause is too high a "
                f"learning rate: try --set lr={self.task.config.lr / 10:g}."
            )
        return loss

    def _validate(self) -> None:
        config = self.task.config
        state = self.state
        for weight in self.network.parameters():  # the epoch's last step has had no loss to show it
            self._finite(float(weight.detach().sum()))
        scores = self.task.validate(self.network.eval())
        lacking = {config.metric, self.ranked_by or config.metric} - scores.keys()
        if lacking:
            finished = self._scores_as_if_finished()
            scores |= {name: value for name, value in finished.items() if name in lacking}
        scores = self.task.ranks.agree(scores)
        if config.metric not in scores:
            raise InputError(
                f"Setting metric={config.metric}: this table gives only {', '.join(scores)}."
            )
        state.history.append({"epoch": len(state.history) + 1, "train_loss": state.loss} | scores)
        state.loss = 0.0
        best = state.history[state.best_epoch - 1][config.metric]  # the first epoch's is its own
        if config.oriented(scores[config.metric]) >= config.oriented(best):
            state.best_epoch = len(state.history)
            self.best = self._copy_of_weights()

    def _copy_of_weights(self) -> Tensors:
        return {name: value.clone() for name, value in self.network.state_dict().items()}

    def _scores_as_if_finished(self) -> Scores:
        weights = self._copy_of_weights()
        self.task.finish(self.network)
        scores, _ = self.task.evaluate(self.network.eval(), "valid")
        self.network.load_state_dict(weights)
        return scores

    def _save(self) -> None:
        self.saved_at = time.monotonic()
        if self.leads:
            network = self.network.state_dict()
            optimizer = self.learner.optimizer_state()
            checkpoints.save(
                self.folder, self.state, network=network, optimizer=optimizer, best=self.best
            )

    def _report(self) -> None:
        self.reported_at = time.monotonic()
        if self.on_progress:
            history = list(self.state.history)
            self.on_progress(Progress(step=self.state.step, steps=self.steps, history=history))
