"""A whole model in memory. `inference/saved.py` keeps one in a folder."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import torch

from vistaray.models.config import ConfigT
from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.specs import PhotoSpec, TextSpec
from vistaray.pipelines.inputs.likeness import Memory
from vistaray.pipelines.inputs.tables import Reading
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.recipes.base import Recipe

if TYPE_CHECKING:
    from vistaray.pipelines.recipes.predictor import Predictor


ShapeT = TypeVar("ShapeT")


@dataclass
class Bundle(Generic[ConfigT, ShapeT]):
    config: ConfigT
    shape: ShapeT  # what the data decided about the network
    backbone: Frozen[PhotoSpec] | None
    memory: Memory
    text_encoders: list[Frozen[TextSpec]] = field(default_factory=list)
    vocabulary: list[str] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)  # each role's name, as training was told

    @property
    def recipe(self) -> Recipe:
        return recipe_named(self.config.model)

    def reading(self, given: Reading) -> Reading:
        """The user's choices, with this model's column names for the roles that they leave open."""
        return given.for_model(self.columns, reads_photos=self.backbone is not None)

    def predictor(self, device: torch.device, allow_private: bool = False) -> "Predictor":
        return self.recipe.predictor(self, device, allow_private)
