"""VistaNet rates a review from its text, and its photos point at the sentences that matter."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vistaray.models.encoders.specs import WHOLE
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.pipelines.inputs import splits, targets
from vistaray.pipelines.inputs.tables import Roles, Row
from vistaray.pipelines.recipes.base import Recipe, Variant
from vistaray.pipelines.recipes.ranges import half_to_double, learning_ranges
from vistaray.pipelines.recipes.request import Examples, Request
from vistaray.pipelines.recipes.vistanet.settings import upgraded_settings
from vistaray.pipelines.runtime.console import Stopwatch, note

if TYPE_CHECKING:
    import torch

    from vistaray.models.metrics import Scores
    from vistaray.models.ranks import Ranks
    from vistaray.models.task import Outputs, Task
    from vistaray.models.vistanet.data import Shape
    from vistaray.models.vistanet.task import LabelledReviews
    from vistaray.pipelines.recipes.bundle import Bundle
    from vistaray.pipelines.recipes.predictor import Answers, CommonScore, Predictor
    from vistaray.pipelines.recipes.prepared import Prepared
    from vistaray.pipelines.recipes.vistanet.predictor import ReviewPredictor
    from vistaray.pipelines.runtime.cluster import Cluster


class VistaNetRecipe(Recipe[VistaNetConfig, "LabelledReviews", "ReviewPredictor"]):
    config_type = VistaNetConfig
    roles = Roles("text", ("photos",), target="label", others=("split", "group"), shown=("label",))
    data_settings = (
        "backbone",
        "image_size",
        "half_precision",
        "reader",
        "text_encoders",
        "glove",
        "word_size",
        "vocabulary_size",
        "max_sentences",
        "max_words",
        "max_photos",
        "mean_photo",
        "mean_from",
        "hierarchy",
    )
    headline = ("accuracy", "macro_f1")
    trivial_baseline = "commonest class"

    def examples(self, request: Request[VistaNetConfig], rows: list[Row]) -> Examples:
        rows = targets.labelled(rows)
        for row in rows:
            row.photos = row.photos[: request.config.max_photos]
        targets.classes_of(splits.training_rows(rows))  # refuses too few, or too many
        return Examples(rows)

    def dry_run(
        self, config: VistaNetConfig, examples: Examples, sides: np.ndarray
    ) -> dict[str, Any]:
        classes = targets.classes_of(splits.training_rows(examples.rows, sides))
        targets.class_numbers(examples.rows, classes)  # notes the classes that training lacks
        return {}

    def photo_outputs(self, filled: Collection[str]) -> tuple[str, ...]:
        return (WHOLE,) if "text" in filled else ()

    def prepare(
        self,
        request: Request[VistaNetConfig],
        examples: Examples,
        cluster: Cluster,
        watch: Stopwatch,
    ) -> Prepared[LabelledReviews]:
        from vistaray.pipelines.recipes.vistanet.preparation import prepare_reviews

        return prepare_reviews(request, examples.rows, cluster, watch)

    def task(
        self,
        config: VistaNetConfig,
        data: LabelledReviews,
        features: dict[str, np.ndarray],
        device: torch.device,
        ranks: Ranks,
    ) -> Task:
        from vistaray.models.vistanet.task import VistaNetTask

        inputs = replace(data.inputs, features=features)
        return VistaNetTask(config, replace(data, inputs=inputs), device, ranks)

    def trivial_scores(self, prepared: Prepared[LabelledReviews], split: str) -> Scores:
        from vistaray.pipelines.recipes.vistanet.report import commonest_class_scores

        return commonest_class_scores(prepared.data, split)

    def write_report(
        self, prepared: Prepared[LabelledReviews], outputs: Outputs, split: str, folder: str
    ) -> None:
        from vistaray.pipelines.recipes.vistanet.report import write_report

        write_report(prepared, outputs, split, folder)

    def search_space(self, config: VistaNetConfig) -> dict[str, Any]:
        return learning_ranges(config) | {
            "hidden_size": half_to_double(config.hidden_size),
            "attention_size": half_to_double(config.attention_size),
        }

    def is_light(self, config: VistaNetConfig) -> bool:
        return config.reader != "tuned"

    def variants(
        self, config: VistaNetConfig, prepared: Prepared[LabelledReviews]
    ) -> dict[str, Variant]:
        from vistaray.pipelines.recipes.vistanet.variants import variants

        has_photos = prepared.bundle.backbone is not None
        if not has_photos:
            note("The variants that need photos are left out.")
        return variants(config, has_photos)

    def comparison_columns(self, scores: Sequence[str]) -> dict[str, str]:
        """Each group's accuracy comes first, as each city's does in the paper."""
        groups = [name for name in scores if name.startswith("accuracy/")]
        return {name: name.removeprefix("accuracy/") for name in (*groups, *self.headline)}

    def upgraded_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return upgraded_settings(saved)

    def shape(self, saved: Mapping[str, Any]) -> Shape:
        from vistaray.models.vistanet.data import Shape

        return Shape(**saved)

    def predictor(
        self, bundle: Bundle, device: torch.device, allow_private: bool = False
    ) -> ReviewPredictor:
        from vistaray.pipelines.recipes.vistanet.predictor import ReviewPredictor

        return ReviewPredictor(bundle, device, allow_private)

    def rows_to_score(self, rows: list[Row]) -> list[Row]:
        return targets.labelled(rows)

    def page(
        self, predictor: ReviewPredictor, parts: Iterable[Answers], title: str, limit: int
    ) -> tuple[bytes, int]:
        from vistaray.pipelines.recipes.vistanet.page import review_page

        return review_page(predictor, parts, title, limit)

    def common_score(
        self, predictors: Sequence[Predictor], parts: Sequence[Answers]
    ) -> CommonScore:
        from vistaray.pipelines.recipes.vistanet.contest import shared_macro_f1

        return shared_macro_f1(predictors, parts)


RECIPE = VistaNetRecipe()
