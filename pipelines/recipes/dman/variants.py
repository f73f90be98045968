"""The DMAN paper's comparisons and our controls."""

from collections.abc import Collection
from typing import Any

from vistaray.models.dman.config import DmanConfig
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.recipes.base import Variant


def variants(config: DmanConfig, usable_metrics: Collection[str]) -> dict[str, Variant]:
    """All are judged as in the paper, by a classifier on the embedding alone, and use their links
    whether or not those help: showing that is the comparison's job."""
    # Without a tag loss, tag scores cannot say which epoch is best.
    triplet = {"tag_weight": 0.0} | ({"metric": "link_auc"} if "link_auc" in usable_metrics else {})
    changes: dict[str, dict[str, Any]] = {
        "CCA": {"embedder": "cca", "whole_photo": True},
        "Triplet": {"attention": False} | triplet,
        "Triplet+Text": {"attention": False},
        "DMAN": {},
        "Control: no links": {"link_weight": 0.0, "neighbour_tags": 0.0},
        "Control: shuffled photos": {"shuffle_photos": True},
        "Control: plain classifier": {"embedder": "plain", "whole_photo": True},
    }
    common: dict[str, Any] = {"classifier": "embedding", "weigh_links": False}
    if config.metric == "map" and "tag_map" in usable_metrics:
        common["metric"] = "tag_map"  # for `map`, that classifier would be trained at every epoch
    changes = {title: common | settings for title, settings in changes.items()}
    if config.classifier == "full":
        changes["DMAN with its full classifier"] = {"weigh_links": False}
    return {
        title: Variant(settings, iterates=not changed(config, settings).closed_form)
        for title, settings in changes.items()
    }
