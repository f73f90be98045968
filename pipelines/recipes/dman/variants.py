"""The DMAN paper's comparisons and our controls."""

from typing import Any

from vistaray.models.dman.config import DmanConfig
from vistaray.pipelines.inputs.settings import changed
from vistaray.pipelines.recipes.base import Variant


def variants(config: DmanConfig, scores_links: bool) -> dict[str, Variant]:
    """All are judged as in the paper, by a classifier on the embedding alone."""
    # Without a tag loss, tag scores cannot say which epoch is best.
    triplet = {"tag_weight": 0.0} | ({"metric": "link_auc"} if scores_links else {})
    changes: dict[str, dict[str, Any]] = {
        "CCA": {"embedder": "cca", "whole_photo": True},
        "Triplet": {"attention": False} | triplet,
        "Triplet+Text": {"attention": False},
        "DMAN": {},
        "Control: no links": {"link_weight": 0.0, "neighbour_tags": 0.0},
        "Control: shuffled photos": {"shuffle_photos": True},
        "Control: plain classifier": {"embedder": "plain", "whole_photo": True},
    }
    for settings in changes.values():
        settings["classifier"] = "embedding"
    if config.classifier == "full":
        changes["DMAN with its full classifier"] = {}
    return {
        title: Variant(settings, iterates=not changed(config, settings).closed_form)
        for title, settings in changes.items()
    }
