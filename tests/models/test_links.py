import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vistaray.models.dman.links import Links, Triplets
from vistaray.models.ragged import Ragged

GROUPS = st.lists(st.lists(st.integers(0, 19), max_size=5, unique=True), max_size=15)


@given(GROUPS, st.integers(0, 99), st.integers(1, 4))
def test_triplets_respect_the_links(groups, seed, k):
    train, rng = np.arange(16), np.random.default_rng(seed)
    links = Links.of(Ragged.of(groups), np.arange(20) < 16)
    linked = {(a, b) for group in groups for a in group for b in group if a != b and max(a, b) < 16}
    anchors, partners = links.pair_up(train, rng)
    assert sorted(anchors) == [*train]
    for anchor, partner in zip(anchors, partners, strict=True):
        assert (anchor, partner) in linked if partner >= 0 else all(a != anchor for a, _ in linked)

    triplets = Triplets.draw(anchors[:7], partners[:7], links, k, rng)
    assert len(set(triplets.photos)) == len(triplets.photos)
    drawn = triplets.photos[triplets.rows]
    for anchor, partner in zip(anchors[:7], partners[:7], strict=True):
        allowed = {
            photo for photo in triplets.photos if photo != anchor and (anchor, photo) not in linked
        }
        mine = drawn[drawn[:, 0] == anchor]
        assert set(mine[:, 1]) <= {partner} and set(mine[:, 2]) <= allowed
        assert len(set(mine[:, 2])) == (min(k, len(allowed)) if partner >= 0 else 0)


def test_a_huge_group_is_stored_and_sampled_without_its_pairs():
    photos = np.arange(100_000)
    links = Links.of(Ragged.of([photos]), np.ones(len(photos), bool))
    assert len(links.members.values) == len(links.groups.values) == len(photos)
    anchors, partners = links.pair_up(photos, np.random.default_rng(0))
    assert (partners >= 0).all() and (partners != anchors).all()
    assert np.isin(partners[:64], anchors[:65]).mean() > 0.7  # most positives are anchors too
    assert links.among(anchors[:64]).all()


def test_every_neighbour_is_drawn_equally_often():
    links = Links.of(Ragged.of([[0, 1, 2, 3]]), np.ones(4, bool))
    counts = np.bincount(links.neighbours(np.full(3000, 1), np.random.default_rng(0)))
    assert counts[1] == 0 and counts[[0, 2, 3]].min() > 900
