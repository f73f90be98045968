"""The weights that 0.1.0 saved, in models and in checkpoints, as today's network holds them."""

from torch import Tensor, nn


def upgrade_weights(network: nn.Module, weights: dict[str, Tensor], *_: object) -> None:
    """A hook for `load_state_dict`, which hands it a copy of the dict to change."""
    if "trust" in weights:
        weights["head_weights"] = weights.pop("trust")
