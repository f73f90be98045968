"""Taking a part of many items, the same part every time."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

ItemsT = TypeVar("ItemsT", np.ndarray, Sequence[str])


def spaced(items: ItemsT, most: int) -> ItemsT:
    """At most so many of the items, evenly spaced."""
    stride = max(1, math.ceil(len(items) / most))
    return items[::stride]
