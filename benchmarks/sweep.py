"""A 12-trial sweep of VistaNet on MVSA with warm features, beside Ray's documented way: a Ray Train
run for each trial, reading through Ray Data. That side gets our trials, scheduler and network."""

import json
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import vistaray
from benchmarks.harness import Setting, agree, ratio, side, timed
from vistaray.jobs.options import request_of
from vistaray.models.devices import CPU
from vistaray.models.learner import Learner
from vistaray.models.ranks import Ranks
from vistaray.models.vistanet.task import VistaNetTask
from vistaray.pipelines import storage
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.runtime.cluster import Cluster
from vistaray.pipelines.runtime.console import Stopwatch


def _ours(setting: Setting) -> tuple[float, list[dict[str, Any]]]:
    result: Any = vistaray.tune(
        "vistanet", setting.table("mvsa"), name="swept", fresh=True, storage=setting.store
    )
    print(result)
    return result.seconds["sweep"], result.trial_results


def _train_loop(settings: dict[str, Any]) -> None:
    import ray.train

    torch.set_num_threads(1)
    task = VistaNetTask(settings["config"], ray.get(settings["data"]), CPU, Ranks())
    learner = Learner(task)
    photos = task.batcher.photo_table.array.copy()  # writable, for what Ray Data delivers
    task.batcher.photo_table.array = photos
    shard = ray.train.get_dataset_shard("train")
    epochs = task.config.epochs
    steps = epochs * len(task.batches(0))
    step = 0
    for epoch in range(1, epochs + 1):
        for batch in shard.iter_batches(
            batch_size=task.config.batch_size, local_shuffle_buffer_size=4096
        ):
            photos[task.data.inputs.photos.take(batch["row"]).values] = np.stack(batch["photo"])
            learner.step(batch["row"], step, steps)
            step += 1
        scores = task.validate(learner.network.eval())
        with tempfile.TemporaryDirectory() as folder:
            torch.save(
                [learner.network.state_dict(), learner.optimizer.state_dict()], f"{folder}/state.pt"
            )
            ray.train.report(
                {"epoch": epoch, "macro_f1": scores["macro_f1"]},
                ray.train.Checkpoint.from_directory(folder),
            )


def _trial(settings: dict[str, Any], config: Any, data: list[Any], folder: str) -> None:
    import ray.train.torch
    from ray.tune.integration.ray_train import TuneReportCallback

    ray.train.torch.TorchTrainer(
        _train_loop,
        train_loop_config={
            "config": changed(config, json.loads(settings["trial"])),
            "data": data[0],
        },
        datasets={"train": ray.data.read_parquet(f"{folder}/train.parquet")},
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(
            ray.tune.get_context().get_trial_id(), folder, callbacks=[TuneReportCallback()]
        ),
    ).fit()


def _documented(setting: Setting, trials: list[dict[str, Any]]) -> tuple[float, float]:
    import ray
    from ray import tune

    from benchmarks.full_ray import full_ray

    request = request_of("vistanet", setting.table("mvsa"), {"storage": setting.store})
    with full_ray(logical_cpus=6), Cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        prepared = request.recipe.prepare(request, request.read(), cluster, Stopwatch())
        features = {
            name: np.array(chosen.staged(folder)) for name, chosen in prepared.features.items()
        }
        data = replace(prepared.data, inputs=replace(prepared.data.inputs, features=features))
        rows = data.splits["train"]
        photos = features["photos"][data.inputs.photos.take(rows).values].astype(np.float32)
        pq.write_table(pa.table({"row": rows, "photo": list(photos)}), f"{folder}/train.parquet")
        scheduler = tune.schedulers.ASHAScheduler(
            "epoch", "macro_f1", "max", grace_period=2, reduction_factor=2
        )
        tuner = tune.Tuner(
            tune.with_parameters(
                _trial, config=request.config, data=[ray.put(data)], folder=folder
            ),
            param_space={
                "trial": tune.grid_search([json.dumps(trial["config"]) for trial in trials])
            },
            tune_config=tune.TuneConfig(
                scheduler=scheduler,
                max_concurrent_trials=2,
                trial_dirname_creator=lambda trial: storage.digest(trial.trial_id),
            ),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        )
        seconds, results = timed(tuner.fit)
        agree(not results.errors, str(results.errors))
        return seconds, results.get_best_result("macro_f1", "max").metrics["macro_f1"]


def run(setting: Setting) -> None:
    setting.model("mvsa")
    ours = side(_ours, setting)
    _, trials = ours.value
    starts = [trial["start_seconds"] for trial in trials]
    print(f"Seconds for each trial to start: {starts}")
    theirs = side(_documented, setting, trials)
    best = max(trial["score"] for trial in trials)
    agree(
        abs(best - theirs.value[1]) < 0.03,
        f"best macro-F1 {best:.3f} against {theirs.value[1]:.3f}",
    )
    ratio("12-trial sweep", ours, theirs, 3)
