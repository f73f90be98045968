"""Logging and registering a trained model."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from vistaray.models.devices import CPU
from vistaray.models.sampling import spaced
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import as_yaml
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.registry import models
from vistaray.pipelines.registry.errors import TrackingError
from vistaray.pipelines.training import checkpoints
from vistaray.pipelines.training.job import Job
from vistaray.pipelines.training.resuming import KEPT_MODEL
from vistaray.pipelines.training.worker import Plan, Trained

EXPLAINED_ROWS = 12


def _describe(job: Job, bundle: Bundle, trained: Trained, split: str, folder: str) -> None:
    prepared = job.prepared
    Path(folder, "config.yaml").write_text(as_yaml(bundle.config))
    Path(folder, "data.json").write_text(json.dumps(prepared.report, indent=1))
    job.recipe.write_report(prepared, trained.outputs[split], split, folder)
    sample = [prepared.rows[place] for place in spaced(prepared.valid, EXPLAINED_ROWS)]
    predictor = bundle.predictor(CPU, job.request.reading.allow_private_urls)
    title = f"{job.request.name}: a sample of validation rows"
    page, _ = job.recipe.page(predictor, [predictor.answer(sample)], title, EXPLAINED_ROWS)
    Path(folder, "explanations.html").write_bytes(page)


def _version_tags(job: Job, plan: Plan, trained: Trained) -> dict[str, str]:
    tags = {
        "config": json.dumps(dataclasses.asdict(plan.config)),
        "data_fingerprint": job.prepared.fingerprint,
        "code_version": job.code_version,
    }
    for split, scores in trained.scores.items():
        tags |= {f"{split}_{name}": str(value) for name, value in scores.items() if "/" not in name}
    return tags


def publish(job: Job, plan: Plan, trained: Trained) -> dict[str, Any]:
    """Returns the keys that the results of `train` and `tune` share."""
    run = job.run
    name = job.request.name
    job.run_folder.claim.check()
    _, saved = checkpoints.load(plan.folder)
    weights = {key: value.numpy() for key, value in saved["network"].items()}
    columns = dict(job.request.reading.columns)
    bundle = dataclasses.replace(
        job.prepared.bundle, config=plan.config, weights=weights, columns=columns
    )
    split = "test" if trained.scores["test"] else "valid"
    with job.watch.stage("register"), tempfile.TemporaryDirectory(prefix="vistaray-") as scratch:
        model = f"{scratch}/model"
        models.save_model(bundle, model)
        logged = f"{scratch}/logged"
        os.mkdir(logged)
        _describe(job, bundle, trained, split, logged)
        tags = {"best_epoch": str(trained.best_epoch), "rank_nodes": " ".join(trained.nodes)}
        tags |= {f"finding_{topic}": found.summary for topic, found in trained.findings.items()}
        try:
            run.log_curves(trained.history)
            run.log_scores(trained.scores, tags)
            run.log_folder(logged)
            number, alias = models.register(run, model, name, _version_tags(job, plan, trained))
        except (TrackingError, storage.OutageError) as error:
            kept = f"{job.folder}/{KEPT_MODEL}"
            storage.copy_folder(model, kept)
            raise TrackingError(
                f"{error}\nThe trained model is safe in {kept}. Run the same command "
                "once MLflow is back, to register it without training again."
            ) from None
    return job.prepared.report | {
        "model_uri": f"models:/{name}/{number}",
        "model": plan.config.model,
        "alias": alias,
        "resources": job.watch.resources,
        "run_id": run.id,
        "metrics": trained.scores,
        "baseline": job.recipe.trivial_scores(job.prepared, split),
        "best_epoch": trained.best_epoch,
        "findings": {
            topic: {"summary": found.summary} | found.facts
            for topic, found in trained.findings.items()
        },
    }
