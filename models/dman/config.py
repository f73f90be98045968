"""DMAN's settings. The defaults are the `default` preset."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from vistaray.models.config import MINILM, VGG16, Config, within

PAPER: dict[str, Any] = {
    "embedder": "paper",
    "backbone": VGG16,
    "whole_photo": False,
    "standardize_regions": False,
    "tag_encoder": None,
    "hidden_size": 128,
    "second_size": 32,
    "positive_weight": 10.0,
    "tag_weight": 1.0,
    "neighbour_tags": 0.0,
    "weigh_links": False,
    "classifier": "embedding",
    "calibrate": False,
    "optimizer": "sgd",
    "schedule": "constant",
    "lr": 0.003,
    "weight_decay": 0.0,
    "epochs": 10,
    "batch_size": 64,
    "min_steps": 0,
    "metric": "tag_map",
}


@dataclass(frozen=True)
class DmanConfig(Config):
    model: ClassVar = "dman"
    metrics: ClassVar = (
        "map",
        "tag_map",
        "p_at_50",
        "tag_p_at_50",
        "link_auc",
        "macro_f1",
        "micro_f1",
    )
    presets: ClassVar = {
        "default": {},
        "paper": PAPER,
        "fast": {"image_size": 112, "half_precision": True},
        "large": {
            "backbone": "vit_base_patch14_dinov2.lvd142m",
            "image_size": 224,
            "hidden_size": 256,
            "batch_size": 256,
        },
    }

    epochs: int = within(8, ge=1)
    batch_size: int = within(64, ge=2)
    lr: float = within(3e-3, gt=0)
    clip: float = within(0.0, ge=0)
    dropout: float = within(0.2, ge=0, lt=1)
    metric: str = "map"

    # `plain` and `cca` are baselines with a closed form.
    embedder: Literal["sharp", "paper", "plain", "cca"] = "sharp"
    attention: bool = True
    whole_photo: bool = True
    standardize_regions: bool = True
    max_tags: int = within(1000, ge=1)
    tag_encoder: str | None = MINILM
    hidden_size: int = within(128, ge=1)
    second_size: int = within(128, ge=1)

    margin: float = within(0.3, ge=0, le=2)
    negatives: int = within(3, ge=1)
    link_weight: float = within(1.0, ge=0)
    tag_weight: float = within(0.1, ge=0)
    positive_weight: float = within(1.0, gt=0)
    neighbour_tags: float = within(2.0, ge=0)
    weigh_links: bool = True
    held_out_links: float = within(0.05, ge=0, lt=1)

    classifier: Literal["full", "embedding"] = "full"
    calibrate: bool = True

    @property
    def closed_form(self) -> bool:
        return self.embedder in ("plain", "cca")
