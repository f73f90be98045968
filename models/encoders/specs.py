"""What a frozen encoder is, as plain data that a saved model keeps, and what all encoders do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

# The outputs that an encoder can give. Each is a column of the feature store.
WHOLE = "whole"  # one vector for a photo
REGIONS = "regions"  # one for each of its regions
SENTENCES = "sentences"  # one for a sentence


@dataclass(frozen=True)
class PhotoSpec:
    name: str
    key: str  # names the features: it covers the weights and the preprocessing
    size: int  # the side in pixels; 0 if the features come ready-made
    shapes: dict[str, list[int]]  # of each output, for one photo
    architecture: str = ""  # timm's name for it
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    half: bool = False  # whether a CPU computes in bfloat16


@dataclass(frozen=True)
class TextSpec:
    name: str
    key: str
    width: int
    transformer: dict[str, Any]  # transformers' own configuration
    tokenizer: str  # as the tokenizers library saves it
    half: bool = False


Spec = PhotoSpec | TextSpec
Input_contra = TypeVar("Input_contra", contravariant=True)


class Encoder(Protocol[Input_contra]):
    """A frozen network that is ready to run."""

    @property
    def spec(self) -> Spec: ...

    def __call__(self, inputs: Sequence[Input_contra], /) -> dict[str, np.ndarray]:
        """For each of its outputs, a float16 array with one row an input."""
