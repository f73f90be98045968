"""On small synthetic trees in each set's layout."""

import json

import pytest

import vistaray
from tests.support import read_rows


@pytest.fixture
def imported(tmp_path):
    def run(dataset, files, **options):
        for name, content in files.items():
            (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        text = json.dumps(
            read_rows(
                vistaray.import_(dataset, tmp_path / "source", tmp_path / "out", **options).table
            )
        )
        return json.loads(text.replace(f"{tmp_path}/source/", ""))

    return run


def test_yelp_uses_the_ready_made_features(imported):
    review = {
        "_id": "r",
        "Text": "good .|||bad .",
        "Rating": 4,
        "City": "New York",
        "Photos": [{"_id": "-ab"}],
    }
    line = json.dumps(review) + "\n"
    rows = imported(
        "yelp-vistanet",
        {
            "train.json": line,
            "valid.json": line,
            "test/New York_test.json": line,
            "photo_features/-a/-ab.npy": "",
        },
    )
    assert [row.pop("split") for row in rows] == ["train", "valid", "test"]
    assert rows[0] == {
        "id": "r",
        "text": "good .\nbad .",
        "photos": ["photo_features/-a/-ab.npy"],
        "label": 4,
        "group": "New York",
    }


def test_mvsa_applies_the_usual_rule_and_reads_both_encodings(imported):
    votes = [
        "neutral,positive",
        "positive,negative",
        "neutral,neutral",
        "negative,neutral\tnegative,neutral\tpositive,positive",
        "negative,neutral\tneutral,neutral\tpositive,neutral",
    ]
    files = {
        "labelResultAll.txt": "ID\ttext,image\r\n"
        + "".join(f"{n}\t{vote}\r\n" for n, vote in enumerate(votes))
    }
    files |= {f"data/{n}.txt": "so good… 好".encode("gb18030" if n else "utf-8") for n in range(5)}
    rows = imported("mvsa", files)
    assert [(row["id"], row["label"]) for row in rows] == [
        ("0", "positive"),
        ("2", "neutral"),
        ("3", "negative"),
    ]
    assert {row["text"] for row in rows} == {"so good… 好"}
    labels = files["labelResultAll.txt"]
    for saved in (labels.partition("\n")[2], labels.replace("\n", "")):  # no header; CR alone
        assert imported("mvsa", files | {"labelResultAll.txt": saved}) == rows
    with pytest.raises(vistaray.InputError, match="not UTF-8"):
        imported("mvsa", files | {"labelResultAll.txt": labels.encode("utf-16")})


def test_nus_wide_keeps_rows_whose_flickr_id_repeats(imported):
    files = {
        "ImageList/Imagelist.txt": "actor\\0002_17.jpg\r\nsky\\0009_17.jpg\r\n",
        "ImageList/TestImagelist.txt": "sky\\0009_17.jpg\r\n",
        "NUS_WID_Tags/TagList1k.txt": "sky\r\nman\r\n",
        "NUS_WID_Tags/AllTags1k.txt": "0\t1\t\n1\t1\t\n",
        "Groundtruth/AllLabels/Labels_clouds.txt": "0\n1\n",
        "Flickr/sky/0009_17.jpg": "",
    }
    assert imported("nus-wide", files) == [
        {
            "id": "actor/0002_17",
            "photo": "Flickr/actor/0002_17.jpg",
            "tags": ["man"],
            "labels": [],
            "split": "train",
        },
        {
            "id": "sky/0009_17",
            "photo": "Flickr/sky/0009_17.jpg",
            "tags": ["sky", "man"],
            "labels": ["clouds"],
            "split": "test",
        },
    ]
    with pytest.raises(vistaray.InputError, match=r"Labels_clouds\.txt has 1 lines"):
        imported("nus-wide", {"Groundtruth/AllLabels/Labels_clouds.txt": "0\n"})


def test_mirflickr_takes_the_broad_labels(imported):
    files = {
        "notes/dog.txt": "2\r\n10\r\n",
        "notes/dog_r1.txt": "2\n",
        "notes/README.txt": "Hello",
        "notes/plant_life.txt": "10\n",
    }
    files |= {
        "mirflickr/im2.jpg": "",
        "mirflickr/im10.jpg": "",
        "mirflickr/meta/tags/tags2.txt": "pup\r\npet\r\n",
        "mirflickr/meta/tags/tags10.txt": "",
        "mirflickr/meta/tags_raw/tags2.txt": "A Pup",
    }
    rows = imported("mirflickr", files)
    assert [(row["id"], row["tags"], row["labels"]) for row in rows] == [
        ("im2", ["pup", "pet"], ["dog"]),
        ("im10", [], ["dog", "plant_life"]),
    ]


def test_pascal_joins_tags_and_owners(imported, table):
    annotation = "<annotation><owner><flickrid>{}</flickrid></owner>{}</annotation>"
    files = {
        "ImageSets/Main/cat_trainval.txt": "000005  1\n000007 -1\n000009  0\n",
        "ImageSets/Main/val.txt": "000007\n",
        "Annotations/000005.xml": annotation.format("owner-1", ""),
        "Annotations/000007.xml": annotation.format("?", "<object><name>bus</name></object>"),
    }
    rows = imported("pascal-voc", files, tags=table([{"id": 5, "tags": "kitten, pet"}]))
    assert [
        (row["id"], row["tags"], row["labels"], row["owner"], row["split"]) for row in rows
    ] == [
        ("000005", ["kitten", "pet"], ["cat"], "owner-1", "train"),
        ("000007", [], ["bus"], None, "valid"),
        ("000009", [], [], None, "train"),
    ]


def test_the_wrong_folder_is_named(imported):
    with pytest.raises(vistaray.InputError, match=r"has no labelResultAll\.txt"):
        imported("mvsa", {"other.txt": ""})


def test_a_table_in_the_destination_is_never_replaced(imported, tmp_path):
    files = {"labelResultAll.txt": "0\tneutral,neutral\n", "data/0.txt": "fine"}
    assert imported("mvsa", files) == imported("mvsa", files)
    (table := tmp_path / "out" / "reviews.jsonl").write_text("mine")
    with pytest.raises(vistaray.InputError, match="already holds another table"):
        imported("mvsa", files)
    with pytest.raises(vistaray.InputError, match="already holds another table"):
        vistaray.import_("mvsa", tmp_path / "source", table)
    assert table.read_text() == "mine"
