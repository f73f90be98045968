"""The settings that 0.1.0 saved, as today's."""

from collections.abc import Mapping
from typing import Any

# What 0.1.0 wrote into every model and config.yaml, beside the settings that all models share.
SAVED_SETTINGS = frozenset(
    {
        "reader",
        "text_encoders",
        "encoder_lr",
        "glove",
        "word_size",
        "vocabulary_size",
        "max_sentences",
        "max_words",
        "hierarchy",
        "max_photos",
        "mean_photo",
        "attention",
        "photo_path",
        "hidden_size",
        "attention_size",
        "heads",
        "ordinal",
        "balance",
        "calibrate",
    }
)

# In 0.1.0 the reader decided these. They are spelled out, so that no later preset changes them.
WITH_WORDS = {
    "initial_weights": "glorot",
    "mean_from": "backbone",
    "fill_slots": True,
    "standardize_photos": False,
    "photo_dropout": False,
}
WITH_AN_ENCODER = {
    "initial_weights": "torch",
    "mean_from": "training",
    "fill_slots": False,
    "standardize_photos": True,
    "photo_dropout": True,
}


def upgraded_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A file that names only a few settings is the user's own, and means just what it says."""
    if not saved.keys() >= SAVED_SETTINGS or saved.keys() >= WITH_WORDS.keys():
        return dict(saved)
    if saved["reader"] == "words":
        return WITH_WORDS | dict(saved)
    return WITH_AN_ENCODER | dict(saved) | {"mean_photo": None}  # only the word reader used it
