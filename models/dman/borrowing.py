"""People leave out most tags that apply, so a photo borrows those of its neighbours."""

import numpy as np

from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.links import NOBODY, Links

DRAWS = 8  # lenders at one link from the photo, and as many again at two


class TagBorrowing:
    """Among tagged photos only: an untagged one has nothing to lend, and gets no tag loss."""

    def __init__(self, data: SocialPhotos, weight: float) -> None:
        self.data = data
        self.weight = weight
        self.links = Links.of(data.links.members, data.tags.lengths > 0)

    @property
    def possible(self) -> bool:
        return bool(self.weight and len(self.links.members))

    def targets(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """[rows, L]: 1 for a photo's own tags, and for any other, `weight` times the share of its
        lenders that have it."""
        targets = self.data.tag_flags(rows)
        if not self.possible:
            return targets
        borrowers = np.repeat(np.arange(len(rows)), DRAWS)
        near = self.links.neighbours(rows[borrowers], rng)
        borrowers = borrowers[near != NOBODY]
        near = near[near != NOBODY]
        far = self.links.neighbours(near, rng)
        for lenders in (near, far):
            lent = self.data.tags.take(lenders)
            np.add.at(targets, (borrowers[lent.owners], lent.values), self.weight / (2 * DRAWS))
        return np.minimum(targets, 1)
