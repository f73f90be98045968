"""DMAN embeds social photos from their pixels, tags and links."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from vistaray.models.dman.config import DmanConfig
from vistaray.models.encoders.specs import REGIONS, WHOLE
from vistaray.pipelines.inputs import ids, splits, targets
from vistaray.pipelines.inputs.tables import Roles, Row
from vistaray.pipelines.recipes.base import Recipe, Variant
from vistaray.pipelines.recipes.dman import links
from vistaray.pipelines.recipes.dman.variants import variants
from vistaray.pipelines.recipes.ranges import around, half_to_double, learning_ranges
from vistaray.pipelines.recipes.request import Examples, Request
from vistaray.pipelines.runtime.console import Stopwatch

if TYPE_CHECKING:
    import torch

    from vistaray.models.dman.data import SocialPhotos
    from vistaray.models.dman.embedders import Shape
    from vistaray.models.metrics import Scores
    from vistaray.models.ranks import Ranks
    from vistaray.models.task import Outputs, Task
    from vistaray.pipelines.recipes.bundle import Bundle
    from vistaray.pipelines.recipes.dman.predictor import PhotoPredictor
    from vistaray.pipelines.recipes.predictor import Answers, CommonScore, Predictor
    from vistaray.pipelines.recipes.prepared import Prepared
    from vistaray.pipelines.runtime.cluster import Cluster

COMPARED_SCORES = (
    *("micro_precision", "micro_recall", "micro_f1", "macro_precision", "macro_recall", "macro_f1"),
    *("map", "p_at_10", "p_at_50", "p_at_10_distance", "p_at_50_distance", "link_auc"),
)
# For a table without labels, or with none that is also a tag.
COMPARED_TAG_SCORES = (
    *("tag_map", "tag_p_at_10", "tag_p_at_50", "tag_p_at_10_distance", "tag_p_at_50_distance"),
    "link_auc",
)


class DmanRecipe(Recipe[DmanConfig, "SocialPhotos", "PhotoPredictor"]):
    config_type = DmanConfig
    roles = Roles("photo", ("tags",), target="tags", others=("labels", "split"))
    data_settings = (
        "backbone",
        "image_size",
        "half_precision",
        "embedder",
        "whole_photo",
        "max_tags",
        "tag_encoder",
        "held_out_links",
    )
    headline = ("map", "p_at_50", "tag_map", "tag_p_at_50")
    trivial_baseline = "random ranking"
    takes_links = True
    can_index = True

    def examples(self, request: Request[DmanConfig], rows: list[Row]) -> Examples:
        targets.common_tags(splits.training_rows(rows), 1)  # refuses a table without tags
        if request.links is not None:
            ids.check_links(request.table, request.links, rows, request.reading)
            return Examples(rows, links.from_table(request.links, rows, request.reading))
        if request.link_by:
            return Examples(rows, links.from_column(rows))
        return Examples(rows, links.from_rare_tags(rows))

    def dry_run(self, config: DmanConfig, examples: Examples, sides: np.ndarray) -> dict[str, Any]:
        assert examples.links is not None
        tags = targets.common_tags(splits.training_rows(examples.rows, sides), config.max_tags)
        trained, _ = links.divide(examples.links, sides, config.held_out_links)
        return {"tags": len(tags), "links": links.counts(trained)}

    def photo_outputs(self, filled: Collection[str]) -> tuple[str, ...]:
        """Regions are a hundred times the size of one vector, so reviews go without."""
        holds_reviews = "text" in filled and "tags" not in filled
        return () if holds_reviews else (REGIONS, WHOLE)

    def prepare(
        self, request: Request[DmanConfig], examples: Examples, cluster: Cluster, watch: Stopwatch
    ) -> Prepared[SocialPhotos]:
        from vistaray.pipelines.recipes.dman.preparation import prepare_photos

        assert examples.links is not None
        return prepare_photos(request, examples.rows, examples.links, cluster, watch)

    def task(
        self,
        config: DmanConfig,
        data: SocialPhotos,
        features: dict[str, np.ndarray],
        device: torch.device,
        ranks: Ranks,
    ) -> Task:
        from vistaray.models.dman.task import DmanTask

        return DmanTask(config, replace(data, features=features), device, ranks)

    def trivial_scores(self, prepared: Prepared[SocialPhotos], split: str) -> Scores:
        from vistaray.pipelines.recipes.dman.report import random_ranking_scores

        return random_ranking_scores(prepared.data, split)

    def write_report(
        self, prepared: Prepared[SocialPhotos], outputs: Outputs, split: str, folder: str
    ) -> None:
        from vistaray.pipelines.recipes.dman.report import write_report

        write_report(prepared, outputs, split, folder)

    def search_space(self, config: DmanConfig) -> dict[str, Any]:
        return learning_ranges(config) | {
            "hidden_size": half_to_double(config.hidden_size),
            "second_size": half_to_double(config.second_size),
            "margin": {"low": 0.1, "high": 0.6},
            "negatives": {"low": 1, "high": 8},
            "tag_weight": around(config.tag_weight, 4),
            "positive_weight": around(config.positive_weight, 3),
        }

    def usable_metric(self, metric: str, data: SocialPhotos) -> str:
        from vistaray.pipelines.recipes.dman.selection import usable_metric

        return usable_metric(metric, data)

    def variants(self, config: DmanConfig, prepared: Prepared[SocialPhotos]) -> dict[str, Variant]:
        from vistaray.pipelines.recipes.dman.selection import usable_metrics

        return variants(config, usable_metrics(prepared.data))

    def comparison_columns(self, scores: Sequence[str]) -> dict[str, str]:
        wanted: tuple[str, ...] = COMPARED_SCORES if "map" in scores else ()
        if "p_at_10" not in scores or "map" not in scores:
            wanted += COMPARED_TAG_SCORES
        return {name: name for name in wanted if name in scores}

    def upgraded_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A file that names only a few settings is the user's own, and means just what it says."""
        is_paper = saved.get("embedder") == "paper"
        added = {"whole_photo": not is_paper, "standardize_regions": not is_paper}
        added["weigh_links"] = False
        lacking = {field.name for field in fields(DmanConfig)} - saved.keys()
        return added | dict(saved) if lacking == added.keys() else dict(saved)

    def shape(self, saved: Mapping[str, Any]) -> Shape:
        from vistaray.models.dman.embedders import Shape

        return Shape(**saved)

    def predictor(
        self, bundle: Bundle, device: torch.device, allow_private: bool = False
    ) -> PhotoPredictor:
        from vistaray.pipelines.recipes.dman.predictor import PhotoPredictor

        return PhotoPredictor(bundle, device, allow_private)

    def page(
        self, predictor: PhotoPredictor, parts: Iterable[Answers], title: str, limit: int
    ) -> tuple[bytes, int]:
        from vistaray.pipelines.recipes.dman.page import photo_page

        return photo_page(predictor, parts, title, limit)

    def search_page(
        self,
        predictor: PhotoPredictor,
        hits: Sequence[dict[str, Any]],
        query: str,
        tags: Sequence[int],
    ) -> bytes:
        from vistaray.pipelines.recipes.dman.page import search_page

        return search_page(predictor, hits, query, tags)

    def common_score(
        self, predictors: Sequence[Predictor], parts: Sequence[Answers]
    ) -> CommonScore:
        from vistaray.pipelines.recipes.dman.contest import shared_map

        return shared_map(predictors, parts)


RECIPE = DmanRecipe()
