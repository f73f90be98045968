"""VistaNet's settings. The defaults are the `default` preset."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from vistaray.models.config import MOBILENET, VGG16, Config, within
from vistaray.models.errors import InputError

E5_SMALL = "intfloat/e5-small-v2"

PAPER: dict[str, Any] = {
    "reader": "words",
    "backbone": VGG16,
    "max_sentences": 30,
    "max_words": 30,
    "max_photos": 3,
    "fill_slots": True,
    "mean_from": "backbone",
    "standardize_photos": False,
    "photo_dropout": False,
    "vocabulary_size": 40_000,
    "hidden_size": 50,
    "attention_size": 100,
    "initial_weights": "glorot",
    "dropout": 0.5,
    "optimizer": "rmsprop",
    "schedule": "constant",
    "lr": 1e-3,
    "weight_decay": 0.0,
    "epochs": 20,
    "patience": 20,
    "min_steps": 0,
    "heads": 1,
    "photo_path": "none",
    "ordinal": False,
    "balance": 0.0,
    "calibrate": False,
}


@dataclass(frozen=True)
class VistaNetConfig(Config):
    model: ClassVar = "vistanet"
    metrics: ClassVar = ("macro_f1", "accuracy", "loss", "calibration_error")
    presets: ClassVar = {
        "default": {},
        "paper": PAPER,
        "fast": {"backbone": MOBILENET, "half_precision": True, "heads": 2},
        "large": {
            "reader": "tuned",
            "text_encoders": ("intfloat/e5-base-v2",),
            "backbone": "vit_base_patch14_dinov2.lvd142m",
            "image_size": 224,
            "epochs": 4,
            "min_steps": 0,
        },
    }

    epochs: int = within(6, ge=1)

    # Sentences: from words with a GRU, from frozen encoders, or from an encoder that is fine-tuned.
    reader: Literal["words", "frozen", "tuned"] = "frozen"
    text_encoders: tuple[str, ...] = (E5_SMALL,)
    encoder_lr: float = within(2e-5, gt=0)
    glove: str | None = None
    word_size: int = within(200, ge=1)
    vocabulary_size: int = within(50_000, ge=2)
    max_sentences: int = within(64, ge=1)
    max_words: int = within(96, ge=1, le=500)
    hierarchy: bool = True

    # Photos
    max_photos: int = within(8, ge=1)
    # MEAN is the feature in a slot without a photo. It is read from `mean_photo`, or else is the
    # mean of the training photos, or the backbone's output for a picture of its mean colour.
    mean_photo: str | None = None
    mean_from: Literal["training", "backbone"] = "training"
    fill_slots: bool = False  # MEAN in every free one of max_photos + 1 slots, not in one alone
    standardize_photos: bool = True
    photo_dropout: bool = True
    attention: Literal["visual", "text", "none"] = "visual"
    photo_path: Literal["gate", "average", "max", "none"] = "gate"

    hidden_size: int = within(64, ge=1)
    attention_size: int = within(64, ge=1)
    heads: int = within(4, ge=1)
    initial_weights: Literal["torch", "glorot"] = "torch"  # of the linear layers
    ordinal: bool | Literal["auto"] = "auto"  # whether classes that are numbers are a scale
    balance: float = within(0.25, ge=0, le=1)
    calibrate: bool = True

    @property
    def all_heads(self) -> int:
        """`heads`, and the one that reads n-grams beside frozen encoders."""
        return self.heads + 1 if self.reader == "frozen" else self.heads

    def check(self) -> None:
        if self.glove and self.reader != "words":
            raise InputError("Setting glove is for the GRU over words. Add --preset paper.")
        if self.reader != "words" and not self.text_encoders:
            raise InputError("Setting text_encoders needs at least one name.")
        if self.reader == "tuned" and len(self.text_encoders) > 1:
            raise InputError("Setting reader=tuned takes one name in text_encoders.")
