"""A sweep's table of trials, and its plot of which settings mattered."""

import tempfile
from typing import Any

import optuna
import pyarrow as pa

from vistaray.pipelines.pages import plots
from vistaray.pipelines.storage.outputs import writer_for
from vistaray.pipelines.tuning.proposals import study_of
from vistaray.pipelines.tuning.sweep import Sweep


def log_sweep(sweep: Sweep) -> list[dict[str, Any]]:
    """Returns a row for each trial. A stopped trial's score is that of its last epoch."""
    ledger, metric = sweep.ledger, sweep.ledger.metric
    rows: list[dict[str, Any]] = [
        {
            "trial": trial.number,
            "status": trial.status,
            "epochs": len(trial.history),
            "score": (trial.scores or (trial.history or [{}])[-1]).get(metric),
            "config": trial.settings,
            "start_seconds": trial.start_seconds,
            "run_id": trial.run_id,
            "error": trial.error,
        }
        for trial in ledger.trials
    ]
    with tempfile.TemporaryDirectory(prefix="vistaray-") as folder:
        flat = [
            {key: value for key, value in row.items() if key != "config"} | row["config"]
            for row in rows
        ]
        if flat:
            writer_for(f"{folder}/trials.csv")([flat], pa.schema(dict.fromkeys(flat[0], pa.null())))
        study, importance = study_of(ledger, sweep.space), dict.fromkeys(sweep.space, 0.0)
        if len({trial.value for trial in study.trials}) > 1:
            evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
            importance |= optuna.importance.get_param_importances(study, evaluator=evaluator)
        title = f"Which settings mattered, over {len(study.trials)} trials"
        plots.bars(
            importance,
            f"Share of the variance in valid {metric} (fANOVA)",
            title,
            f"{folder}/importance.png",
        )
        sweep.job.run.log_folder(folder)
    return rows
