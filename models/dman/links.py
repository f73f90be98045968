"""Links between photos, and the triplets drawn from them.

Every link is a group whose members are all linked to each other. A row of a links table is a group
of two; an owner or album is a larger one, and its pairs are never listed.
"""

from dataclasses import dataclass

import numpy as np

from vistaray.models.ragged import Ragged

NOBODY = -1  # in place of a photo
MATCHING_ROUNDS = 12  # each round matches a share of the photos that are left; later ones add few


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

    @property
    def linked(self) -> np.ndarray:
        """For each photo, whether it has a link."""
        return self.groups.lengths > 0

    def neighbours(self, photos: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """One random linked photo for each, or NOBODY."""
        first_group = self.groups.offsets[photos]
        group_count = self.groups.offsets[photos + 1] - first_group
        linked = group_count > 0

        # Draw one of the photo's groups.
        group = self.groups.values[first_group[linked] + rng.integers(group_count[linked])]

        # Draw from all but its last member, who stands in when a photo draws itself.
        first = self.members.offsets[group]
        last = self.members.offsets[group + 1] - 1
        drawn = self.members.values[rng.integers(first, last)]
        drew_itself = drawn == photos[linked]

        found = np.full(len(photos), NOBODY)
        found[linked] = np.where(drew_itself, self.members.values[last], drawn)
        return found

    def among(self, photos: np.ndarray) -> np.ndarray:
        """[n, n]: whether two of these photos are linked, or are the same one."""
        # Number these photos' groups from 0, so that the cost does not grow with the table.
        groups = self.groups.take(photos)
        _, numbers, sizes = np.unique(groups.values, return_inverse=True, return_counts=True)
        groups = Ragged(groups.offsets, numbers)

        # Only a group that holds two of the photos links any.
        shared = groups.keep(sizes[numbers] > 1)
        members = shared.transposed(len(sizes))

        # For each photo and each of its groups, link the photo to that group's members.
        mates = members.take(shared.values)
        photo_of_mate = shared.owners[mates.owners]
        linked = np.eye(len(photos), dtype=bool)
        linked[photo_of_mate, mates.values] = True
        return linked

    def pair_up(
        self, photos: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A shuffle of `photos`, and a linked partner for each, or NOBODY.

        Most photos are matched into adjacent pairs that are each other's partner, so one forward
        pass serves a photo both as an anchor and as a positive.
        """
        match = self._matching(photos, rng)

        # Both photos of a pair take the random place of the lower one, and so end side by side.
        lower = np.where(match[photos] == NOBODY, photos, np.minimum(photos, match[photos]))
        distinct, numbers = np.unique(lower, return_inverse=True)
        places = rng.permutation(len(distinct))[numbers]
        shuffled = photos[np.argsort(places, kind="stable")]

        # A photo that is left over takes any neighbour, though that one has another partner.
        any_neighbour = self.neighbours(shuffled, rng)
        partners = np.where(match[shuffled] == NOBODY, any_neighbour, match[shuffled])
        return shuffled, partners

    def _matching(self, photos: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For every photo of the table, the linked one that it is matched with, or NOBODY."""
        match = np.full(len(self.groups), NOBODY)
        for _ in range(MATCHING_ROUNDS):
            # In a random order, each unmatched photo proposes to a neighbour.
            asking = rng.permutation(photos[match[photos] == NOBODY])
            asked = self.neighbours(asking, rng)
            available = (asked != NOBODY) & (match[asked] == NOBODY)
            asking = asking[available]
            asked = asked[available]

            # A proposal holds if it is the earliest to involve either of its photos.
            turns = np.arange(len(asking))
            earliest = np.full(len(match), len(asking))
            np.minimum.at(earliest, asking, turns)
            np.minimum.at(earliest, asked, turns)
            holds = (earliest[asking] == turns) & (earliest[asked] == turns)

            match[asking[holds]] = asked[holds]
            match[asked[holds]] = asking[holds]
        return match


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
        has_partner = partners != NOBODY
        photos = np.concatenate([anchors, np.setdiff1d(partners[has_partner], anchors)])

        # Find each partner's position in `photos`.
        by_number = np.argsort(photos)
        positives = by_number[np.searchsorted(photos[by_number], partners)]

        # [anchors, photos]. An anchor without a partner is in no triplet, so all are barred to it.
        barred = links.among(photos)[: len(anchors)] | ~has_partner[:, None]

        # Shuffle the batch for each anchor, with the barred photos last, and take the first k.
        sort_keys = rng.random(barred.shape) + barred
        candidates = np.argsort(sort_keys, axis=1)[:, :k]
        allowed = ~np.take_along_axis(barred, candidates, 1)

        anchor, slot = np.nonzero(allowed)
        return cls(photos, np.stack([anchor, positives[anchor], candidates[anchor, slot]], 1))
