import shutil

import pytest

import vistaray
from tests.support import read_rows
from vistaray import InputError


@pytest.fixture
def rows(social):
    return read_rows(social)[:60]


def index(dman, store, rows, folder):
    bare = [{"id": row["id"], "photo": row["photo"]} for row in rows]
    return vistaray.index(dman.model_uri, bare, output=folder, storage=store)


def test_search_by_tags_and_by_example_in_s3(dman, store, rows, bucket):
    assert index(dman, store, rows[:40], bucket + "/index").photos["encoded"] == 40
    grown = index(dman, store, rows, folder := bucket + "/index")
    assert grown.rows == 60 and grown.photos == {"encoded": 20, "cached": 40, "unreadable": 0}
    dishes = {row["id"]: set(row["labels"]) for row in rows}
    hits = vistaray.search(folder, tag="Pizza", top=5).results
    assert len(hits) == 5 and all("pizza" in dishes[hit["id"]] for hit in hits)
    predicted = vistaray.load(dman.model_uri, storage=store).predict(rows).set_index("id")["tags"]
    assert [hit["score"] for hit in hits] == pytest.approx(
        sorted((tags["pizza"] for tags in predicted), reverse=True)[:5], abs=1e-3
    )
    assert dishes[vistaray.search(folder, tag=["pizza", "cake"]).results[0]["id"]] == {
        "pizza",
        "cake",
    }
    itself, *others = vistaray.search(folder, photo=rows[50]["photo"], top=100).results
    assert (itself["id"], itself["score"]) == ("p50", pytest.approx(1, abs=1e-3)) and len(
        others
    ) == 59
    with pytest.raises(InputError, match="Did you mean 'pizza'"):
        vistaray.search(folder, tag="piza")


def test_a_changed_photo_is_replaced_and_a_clash_is_refused(dman, vistanet, store, rows, tmp_path):
    mine, folder = (
        {"id": "mine", "photo": shutil.copy(rows[0]["photo"], tmp_path / "mine.jpg")},
        tmp_path / "index",
    )
    index(dman, store, [mine, rows[1]], folder)
    shutil.copy(rows[2]["photo"], mine["photo"])
    assert index(dman, store, [mine], folder).photos["encoded"] == 1
    hits = vistaray.search(folder, photo=rows[2]["photo"]).results
    assert [hit["id"] for hit in hits] == ["mine", "p1"] and hits[0]["score"] > 0.999
    with pytest.raises(InputError, match="already has id 'p1'"):
        index(dman, store, [rows[3] | {"id": "p1"}], folder)
    with pytest.raises(InputError, match="embeds no photos"):
        index(vistanet, store, rows, folder)
    (folder / "index.json").write_text(
        (folder / "index.json").read_text().replace('"weights": "', '"weights": "0')
    )
    with pytest.raises(InputError, match="another model"):
        index(dman, store, rows, folder)
