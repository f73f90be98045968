import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vistaray.pipelines.inputs import likeness, splits
from vistaray.pipelines.inputs.likeness import Memory
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.storage import digest

NO_LEAKS = {"valid": 0, "test": 0}


def review(text, *photos, split=""):
    return Row("here", "", text, photos, split=split)


def plain(count, start=0):
    return [review(f"Review {n}.", f"photo {n}") for n in range(start, start + count)]


def keys_of(rows):
    return {photo: photo for row in rows for photo in row.photos}


def sides_of(rows):
    return splits.assign(rows, keys_of(rows))


def memory_of(rows, sides):
    keys = keys_of(rows)
    return Memory.of([likeness.marks_of(row, keys) for row in rows], sides != "test")


def knows(memory, rows):
    return memory.knows(rows, keys_of(rows)).tolist()


def assert_about_80_10_10(sides):
    counts = Counter(sides.tolist())
    assert all(0.07 < counts[name] / len(sides) < 0.13 for name in ("valid", "test")), counts


def assert_together(sides, groups):
    found = defaultdict(set)
    for side, group in zip(sides, groups, strict=True):
        found[group].add(side)
    assert all(len(of_group) == 1 for of_group in found.values())


@pytest.mark.parametrize(("photos", "each"), [(300, 2), (60, 5), (20, 30), (10, 40)])
def test_reviews_that_share_a_photo_stay_on_one_side(photos, each):
    rows = [review(f"Review {n}", f"own {n}", f"shared {n % photos}") for n in range(photos * each)]
    sides = sides_of(rows)
    assert_together(sides, [row.photos[1] for row in rows])
    assert_about_80_10_10(sides)


def test_reviews_that_differ_only_in_punctuation_stay_on_one_side():
    forms = (
        "Don't go, room {}.",
        "dont go room {}!!!",
        "“DON’T go” – room {}…",
        "Dont go。room {} ~",
    )
    rows = [review(form.format(n), f"photo {n} {form}") for n in range(150) for form in forms]
    assert_together(sides_of(rows), np.repeat(range(150), len(forms)))
    different = [review(text) for text in (":)", ":(", "😀", "😡", "कम", "काम", "")]
    assert len({likeness.marks_of(row, {}) for row in different}) == len(different)


def test_large_sets_of_duplicates_train():
    short = ["Good"] * 80 + ["good!"] * 60 + ["Nice"] * 65 + ["Excellent"] * 95
    sides = sides_of([review(text) for text in short] + plain(700))
    assert set(sides[:300]) == {"train"}
    assert_about_80_10_10(sides)


@pytest.mark.parametrize("share", [0.15, 0.5, 0.7, 1])
@pytest.mark.parametrize("shared", ["photo", "wording", "both"])
def test_a_stock_photo_or_phrase_swallows_no_split(share, shared):
    """Among the rest are pairs that share a photo, which still stay together."""
    rows = []
    for n in range(1000):
        stock = n < share * 1000
        text = "Good" if stock and shared != "photo" else f"Review {n}"
        photos = ["stock"] if stock and shared != "wording" else []
        rows.append(review(text, f"photo {n // 2}", *photos))
    sides = sides_of(rows)
    assert_about_80_10_10(sides)
    assert_together(sides, [row.photos[0] for row in rows])
    assert splits.leaks(rows, sides, keys_of(rows)) == NO_LEAKS


def test_a_chain_of_shared_photos_is_cut_in_few_places_and_they_are_counted():
    rows = [review(f"Review {n}", f"photo {n}", f"photo {n + 1}") for n in range(1000)]
    sides = sides_of(rows)
    assert_about_80_10_10(sides)
    cuts = (sides[1:] != sides[:-1]).sum()
    assert 0 < sum(splits.leaks(rows, sides, keys_of(rows)).values()) <= cuts < 20


def test_a_table_without_duplicates_is_split_as_the_first_release_did_however_it_grows():
    for rows in (plain(60), plain(600)):
        lots = [int(digest(row.text.lower())[:15], 16) / 16**15 for row in rows]
        expected = ["valid" if lot < 0.1 else "test" if lot < 0.2 else "train" for lot in lots]
        assert sides_of(rows).tolist() == expected


tables = st.lists(
    st.builds(
        lambda text, photos: review(text, *photos),
        st.sampled_from(["", "Good", "good!", *(f"Review {n}" for n in range(80))]),
        st.lists(st.sampled_from(["stock"] * 20 + [f"photo {n}" for n in range(80)]), max_size=2),
    ),
    min_size=20,
    max_size=120,
)


@given(tables, st.integers(0, 100))
def test_no_split_depends_on_the_order_of_rows(rows, seed):
    rows = rows + plain(3, start=100)
    order = random.Random(seed).sample(range(len(rows)), len(rows))
    sides = sides_of(rows)
    assert set(sides) == set(splits.NAMES)
    assert (sides_of([rows[place] for place in order]) == sides[order]).all()


@given(tables)
def test_a_model_knows_what_it_learned_and_of_its_test_rows_only_the_leaks(rows):
    rows = rows + plain(3, start=100)
    sides = sides_of(rows)
    known = np.array(knows(memory_of(rows, sides), rows))
    assert known[sides != "test"].all()
    assert known[sides == "test"].sum() == splits.leaks(rows, sides, keys_of(rows))["test"]


def test_leaks_count_near_duplicates_in_the_users_own_split(capsys):
    rows = [review(f"Review {n}.", f"photo {n}", "stock", split="train") for n in range(40)]
    rows += [
        review("review 1!", split="valid"),
        review("Only for validation", "stock", split="valid"),
        review("Other words", "photo 2", split="test"),
        review("Only for validation.", split="test"),
        review("New words", "new photo", "stock", split="test"),
    ]
    assert splits.leaks(rows, sides_of(rows), keys_of(rows)) == {"valid": 1, "test": 2}
    assert "3 valid or test row(s)" in capsys.readouterr().err


def test_what_a_model_takes_for_seen():
    rows = plain(50) + [review("Good", f"good {n}", "stock") for n in range(20)]
    memory = memory_of(rows, np.full(len(rows), "train"))
    seen = [review("review 3"), review("", "photo 4"), review("New", "good 1"), review("Good!")]
    new = [review("New"), review("Good", "new photo"), review("New", "stock"), review("")]
    assert knows(memory, seen + new) == [True] * 4 + [False] * 4


def test_the_identities_of_the_first_release_find_copies_and_what_is_like_those():
    learned = [*plain(3), review("No photo then"), review("Two", "a", "b")]
    memory = Memory(identities=np.unique(likeness.identities(learned, keys_of(learned))))
    marked_up = Row("", "", "x", ("photo 2",), marked_up="Review 2.")
    copies = [learned[0], marked_up, review("No photo then", "c"), review("Two", "a", "d", "b")]
    alike = [review("review 0!"), review("Other words", "photo 0")]
    new = [review("New", "new photo"), review("", "another")]
    assert knows(memory, copies + alike + new) == [True] * 6 + [False] * 2
