import pytest

import vistaray
from tests.support import QUICK_DMAN, client_for, read_rows
from vistaray import InputError


def test_promotion_needs_a_win_on_unseen_rows_and_can_be_undone(ray_session, social, store):
    for lr in (1e-7, 1e-2):
        vistaray.train("dman", social, set=QUICK_DMAN | {"lr": lr}, name="contest", storage=store)

    def aliases():
        return {
            alias: int(number)
            for alias, number in client_for(store).get_registered_model("contest").aliases.items()
        }

    assert aliases() == {"champion": 1, "challenger": 2}
    renamed = [
        row | {"id": f"new-{row['id']}", "split": "test"} for row in read_rows(social, "train")
    ]
    with pytest.raises(InputError, match="was used to train"):
        vistaray.promote("models:/contest/2", on=renamed, storage=store)
    won = vistaray.promote("models:/contest@challenger", on=social, storage=store)
    assert won.promoted and won.rows == 27 and aliases() == {"champion": 2, "previous": 1}
    assert (
        not vistaray.promote("models:/contest/1", on=social, storage=store).promoted
        and aliases()["champion"] == 2
    )
    vistaray.promote("models:/contest@previous", storage=store)
    assert aliases() == {"champion": 1, "previous": 2}
