"""A sweep's table of trials, and its plot of which settings mattered."""

import tempfile
from contextlib import suppress
from typing import Any

import optuna
import pyarrow as pa

from vistaray.pipelines.pages import plots
from vistaray.pipelines.storage.outputs import writer_for
from vistaray.pipelines.tuning.spaces import distributions_of
from vistaray.pipelines.tuning.sweep import Sweep


def trial_rows(sweep: Sweep) -> list[dict[str, Any]]:
    """A stopped trial's score is that of its last epoch."""
    return [
        {
            "trial": record.number,
            "status": record.status,
            "epochs": len(record.history),
            "score": record.last_scores.get(sweep.ranking.metric),
            "config": record.settings,
            "start_seconds": record.start_seconds,
            "run_id": sweep.children.run_ids.get(record.id),
            "error": record.error,
        }
        for record in sweep.records
    ]


def _write_table(sweep: Sweep, path: str) -> None:
    """With a column for each setting."""
    rows = trial_rows(sweep)
    for row in rows:
        row |= row.pop("config")
    columns = pa.schema(dict.fromkeys(rows[0], pa.null()))
    writer_for(path)([rows], columns)


def _plot_importance(sweep: Sweep, path: str) -> None:
    distributions = distributions_of(sweep.space)
    study = optuna.create_study(direction="maximize")
    for record, score in sweep.ranking.scored(sweep.records):
        with suppress(ValueError):  # the preset lies outside the user's space
            trial = optuna.trial.create_trial(
                params=record.settings, distributions=distributions, value=score
            )
            study.add_trial(trial)
    importance = dict.fromkeys(sweep.space, 0.0)
    if len({trial.value for trial in study.trials}) > 1:
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        importance |= optuna.importance.get_param_importances(study, evaluator=evaluator)
    measure = f"Share of the variance in valid {sweep.ranking.metric} (fANOVA)"
    title = f"Which settings mattered, over {len(study.trials)} trials"
    plots.bars(importance, measure, title, path)


def log_sweep(sweep: Sweep) -> None:
    with tempfile.TemporaryDirectory(prefix="vistaray-") as folder:
        _write_table(sweep, f"{folder}/trials.csv")
        _plot_importance(sweep, f"{folder}/importance.png")
        sweep.job.run.log_folder(folder)
