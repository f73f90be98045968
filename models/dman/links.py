"""Links between photos, and the triplets drawn from them.

Every link is a group whose members are all linked to each other. A row of a links table is a group
of two; an owner or album is a larger one, and its pairs are never listed.
"""

from dataclasses import dataclass

import numpy as np

from vistaray.models.ragged import Ragged

MATCHING_ROUNDS = 12


@dataclass(frozen=True)
class Links:
    members: Ragged  # group -> photos
    groups: Ragged  # photo -> groups

    @classmethod
    def of(cls, members: Ragged, allowed: np.ndarray) -> "Links":
        """The links among the photos that the mask `allowed` marks."""
        members = members.keep(allowed[members.values])
        members = members.take(np.flatnonzero(members.lengths > 1))
        return cls(members, members.transposed(len(allowed)))

    def neighbours(self, photos: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One random linked photo for each; -1 where there is none."""
        found = np.full(len(photos), -1)
        starts = self.groups.offsets[photos]
        degrees = self.groups.offsets[photos + 1] - starts
        linked = np.flatnonzero(degrees > 0)
        group = self.groups.values[starts[linked] + rng.integers(degrees[linked])]
        first, last = self.members.offsets[group], self.members.offsets[group + 1] - 1
        # Draw from all but the last member, who stands in when a photo draws itself.
        drawn = self.members.values[rng.integers(first, last)]
        found[linked] = np.where(drawn == photos[linked], self.members.values[last], drawn)
        return found

    def among(self, photos: np.ndarray) -> np.ndarray:
        """[n, n]: whether two of these photos are linked, or are the same one."""
        held = self.groups.take(photos)
        _, group, counts = np.unique(held.values, return_inverse=True, return_counts=True)
        shared = Ragged(held.offsets, (np.cumsum(counts > 1) - 1)[group]).keep(counts[group] > 1)
        mates = shared.transposed(0).take(shared.values)
        linked = np.eye(len(photos), dtype=bool)
        linked[shared.owners[mates.owners], mates.values] = True
        return linked

    def pair_up(
        self, photos: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A shuffle of `photos`, and a linked partner for each (-1 for none).

        Most photos are matched into adjacent pairs that are each other's partner, so one forward
        pass serves a photo both as an anchor and as a positive.
        """
        partner = np.full(len(self.groups), -1)
        for _ in range(MATCHING_ROUNDS):
            asking = rng.permutation(photos[partner[photos] < 0])
            asked = self.neighbours(asking, rng)
            free = (asked >= 0) & (partner[asked] < 0)
            asking, asked = asking[free], asked[free]
            # Of the proposals that touch a photo, the earliest wins it.
            turn, earliest = np.arange(len(asking)), np.full(len(partner), len(asking))
            np.minimum.at(earliest, np.concatenate([asking, asked]), np.tile(turn, 2))
            won = (earliest[asking] == turn) & (earliest[asked] == turn)
            partner[asking[won]], partner[asked[won]] = asked[won], asking[won]
        unit = np.where(partner[photos] < 0, photos, np.minimum(photos, partner[photos]))
        order = photos[np.argsort(rng.permutation(len(partner))[unit], kind="stable")]
        return order, np.where(partner[order] < 0, self.neighbours(order, rng), partner[order])


@dataclass(frozen=True)
class Triplets:
    photos: np.ndarray  # each once: the anchors, then partners that are not anchors too
    rows: np.ndarray  # [triplets, 3]: anchor, positive and negative, as positions in `photos`

    @classmethod
    def draw(
        cls,
        anchors: np.ndarray,
        partners: np.ndarray,
        links: Links,
        k: int,
        rng: np.random.Generator,
    ) -> "Triplets":
        """Up to `k` negatives an anchor, from the batch mates that are not linked to it."""
        photos = np.concatenate([anchors, np.setdiff1d(partners[partners >= 0], anchors)])
        order = np.argsort(photos)
        positive = order[np.searchsorted(photos[order], partners)]
        barred = links.among(photos)[: len(anchors)] | (partners < 0)[:, None]
        negative = np.argsort(rng.random(barred.shape) + barred, axis=1)[:, :k]
        anchor, column = np.nonzero(~np.take_along_axis(barred, negative, 1))
        return cls(photos, np.stack([anchor, positive[anchor], negative[anchor, column]], 1))
