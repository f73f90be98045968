"""A table of social photos, as numbers."""

from dataclasses import dataclass, field

import numpy as np

from vistaray.models.dman.embedders import Shape
from vistaray.models.dman.links import Links
from vistaray.models.dman.scores import Truth
from vistaray.models.ragged import Ragged

# Whatever is fitted in one piece takes at most so many rows, so that any table fits in memory.
MOST_ROWS_IN_MEMORY = 30_000
MOST_VALID_ROWS = 2000  # enough to choose a few numbers by


@dataclass
class SocialPhotos:
    """A row with none of the model's tags is *untagged*. That says nothing of what its photo shows,
    so it is no example for or against any tag. The same goes for a row without labels."""

    shape: Shape
    photos: np.ndarray  # row -> distinct photo
    tags: Ragged
    labels: Ragged  # numbered by the shape's labels, and then by `unseen_labels`
    links: Links  # among training rows
    held_out: dict[str, np.ndarray]  # for valid and test, [n, 2] linked rows not trained on
    splits: dict[str, np.ndarray]
    features: dict[str, np.ndarray] = field(default_factory=dict)  # "regions", "whole", "meanings"
    unseen_labels: list[str] = field(default_factory=list)  # which no training row has

    def tagged(self, split: str) -> np.ndarray:
        rows = self.splits[split]
        return rows[self.tags.lengths[rows] > 0]

    def labelled(self, split: str) -> np.ndarray:
        rows = self.splits[split]
        return rows[self.labels.lengths[rows] > 0]

    def annotated(self, split: str) -> np.ndarray:
        """The rows that have tags or labels."""
        return np.union1d(self.tagged(split), self.labelled(split))

    def tag_flags(self, rows: np.ndarray) -> np.ndarray:
        return self.tags.take(rows).flags(len(self.shape.tags))

    def label_flags(self, rows: np.ndarray) -> np.ndarray:
        """For the labels that the model has."""
        labels = self.labels.take(rows)
        count = len(self.shape.labels)
        return labels.keep(labels.values < count).flags(count)

    def truth(self, rows: np.ndarray) -> Truth:
        label_names = [*self.shape.labels, *self.unseen_labels]
        labels = self.labels.take(rows).flags(len(label_names))
        return Truth(self.shape.tags, self.tag_flags(rows), label_names, labels)
