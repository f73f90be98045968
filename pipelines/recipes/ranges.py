"""Parts of a search space. They centre on a config's own values, so they suit every preset."""

from typing import Any

from vistaray.models.config import Config


def around(value: float, factor: float) -> dict[str, Any]:
    """From `value / factor` to `value * factor`, on a log scale. A setting that is off stays so."""
    if not value:
        return {"low": 0, "high": 0}
    return {"low": value / factor, "high": value * factor, "log": True}


def half_to_double(size: int) -> list[int]:
    return sorted({max(1, size // 2), size, 2 * size})


def learning_ranges(config: Config) -> dict[str, Any]:
    return {"lr": around(config.lr, 3), "dropout": {"low": 0.0, "high": max(0.6, config.dropout)}}
