"""The settings that every model has. `docs/training.md` explains each."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
MOBILENET = "mobilenetv3_small_100.lamb_in1k"
VGG16 = "vgg16.tv_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
NO_BACKBONE = "none"


def within(default: Any, **bounds: float) -> Any:
    """A default with bounds (gt, ge, lt, le), which are checked where settings are read."""
    return field(default=default, metadata=bounds)


@dataclass(frozen=True)
class Config:
    model: ClassVar[str] = "vistaray"
    presets: ClassVar[dict[str, dict[str, Any]]]
    metrics: ClassVar[tuple[str, ...]] = ("loss",)  # the first is what a sweep selects by

    seed: int = within(0, ge=0, lt=2**32)
    epochs: int = within(10, ge=1)
    batch_size: int = within(32, ge=1)
    lr: float = within(1e-3, gt=0)
    optimizer: Literal["adamw", "rmsprop", "sgd"] = "adamw"
    schedule: Literal["cosine", "constant"] = "cosine"
    weight_decay: float = within(0.05, ge=0)
    clip: float = within(5.0, ge=0)
    dropout: float = within(0.3, ge=0, lt=1)
    min_steps: int = within(300, ge=0)
    patience: int = within(5, ge=1)
    metric: str = "loss"
    checkpoint_minutes: float = within(5.0, gt=0)
    backbone: str = DINOV2_SMALL
    image_size: int | None = within(None, ge=16, le=1024)
    half_precision: bool = False
    shuffle_photos: bool = False

    def check(self) -> None:
        """Refuse settings that are each allowed, but not together."""

    def oriented(self, score: float, metric: str | None = None) -> float:
        """The score with its sign set so that more is better."""
        return -score if (metric or self.metric) in ("loss", "calibration_error") else score


ConfigT = TypeVar("ConfigT", bound=Config)
