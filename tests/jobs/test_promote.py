from pathlib import Path

import pytest

import vistaray
from tests.support import QUICK_DMAN, client_for, folder_of, read_rows
from vistaray import InputError
from vistaray.models.errors import VistarayError
from vistaray.pipelines.registry import contest


@pytest.fixture(scope="module")
def versions(ray_session, social, store):
    """The first has learned nothing."""
    for lr in (1e-7, 1e-2):
        vistaray.train("dman", social, set=QUICK_DMAN | {"lr": lr}, name="contest", storage=store)
    assert aliases_in(store) == {"champion": 1, "challenger": 2}


def aliases_in(store):
    aliases = client_for(store).get_registered_model("contest").aliases
    return {alias: int(number) for alias, number in aliases.items()}


@pytest.fixture
def promote(versions, store):
    yield lambda version, **options: vistaray.promote(
        f"models:/contest{version}", storage=store, **options
    )
    client = client_for(store)
    client.delete_registered_model_alias("contest", "previous")
    client.set_registered_model_alias("contest", "champion", 1)
    client.set_registered_model_alias("contest", "challenger", 2)


def test_promotion_needs_a_win_on_unseen_rows_and_can_be_undone(promote, social, store):
    renamed = [
        row | {"id": f"new-{row['id']}", "split": "test"} for row in read_rows(social, "train")
    ]
    with pytest.raises(InputError, match="was used to train"):
        promote("/2", on=renamed)
    won = promote("@challenger", on=social)
    assert won.promoted and won.rows == 27 and won.left_out == 156
    low, high = won.interval
    assert 0 < low < won.scores["candidate"] - won.scores["champion"] < high
    assert f"{low:+.3f} to {high:+.3f}" in repr(won)
    assert aliases_in(store) == {"champion": 2, "previous": 1}
    assert not promote("/1", on=social).promoted and aliases_in(store)["champion"] == 2
    promote("@previous")
    assert aliases_in(store) == {"champion": 1, "previous": 2}


def test_neither_a_dry_run_nor_copies_of_a_few_rows_promote(promote, social, store):
    for options in ({}, {"on": social}):
        result = promote("/2", dry_run=True, **options)
        assert result.would_promote and not result.promoted
    few = promote("/2", on=read_rows(social, "test")[:8] * 10)
    assert few.scores["candidate"] > few.scores["champion"]
    assert not few.promoted and "too few" in repr(few)
    assert aliases_in(store) == {"champion": 1, "challenger": 2}


@pytest.mark.parametrize("name", ["network.safetensors", "MLmodel", ""])
def test_a_version_whose_files_are_missing_is_not_promoted(name, promote, store, tmp_path):
    path = Path(folder_of("models:/contest/2", store), name)
    aside = path.rename(tmp_path / "aside")
    try:
        with pytest.raises(InputError, match=name or "missing"):
            promote("/2")
    finally:
        aside.rename(path)
    assert aliases_in(store)["champion"] == 1


def test_a_champion_that_was_not_compared_is_not_replaced(promote, social, store, monkeypatch):
    client = client_for(store)
    other = client.copy_model_version("models:/contest/1", "contest").version
    compare = contest.contest

    def while_another_is_promoted(*arguments):
        client.set_registered_model_alias("contest", "champion", other)
        return compare(*arguments)

    monkeypatch.setattr(contest, "contest", while_another_is_promoted)
    with pytest.raises(VistarayError, match="changed"):
        promote("/2", on=social)
    assert aliases_in(store)["champion"] == int(other)
