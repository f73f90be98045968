import csv
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vistaray import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import cells, splits, targets
from vistaray.pipelines.inputs.tables import Reading, Row, label_names, read_rows
from vistaray.pipelines.recipes import recipe_named

CLEAN = [
    {
        "id": "007",
        "text": 'Fine; "ok",\nthen café',
        "label": 5,
        "photos": ["p/a, b.jpg", "p/c.png"],
        "split": "train",
    },
    {"id": "8", "text": "NA", "label": 1, "photos": [], "split": "valid"},
]


def read(source, model="vistanet", **choices):
    reading = Reading(**choices)
    return read_rows(source, recipe_named(model).roles.to_train(reading), reading.encoding)


def meaning(rows):
    return [(row.id, row.text, row.labels, row.photos, row.split) for row in rows]


def expected(folder):
    return [
        ("007", CLEAN[0]["text"], ("5",), (f"{folder}/p/a, b.jpg", f"{folder}/p/c.png"), "train"),
        ("8", "NA", ("1",), (), "valid"),
    ]


def as_csv(header=tuple(CLEAN[0]), lists=json.dumps, **dialect):
    text = io.StringIO()
    rows = [
        [lists(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in CLEAN
    ]
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def zipped(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("t.csv", text)
    return buffer.getvalue()


JSONL = "".join(json.dumps(row) + "\n" for row in CLEAN)
SAVED = {
    "clean.csv": as_csv(),
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "tabs.csv": as_csv(delimiter="\t"),
    "bom-crlf.csv": "\ufeff" + as_csv(quoting=csv.QUOTE_ALL).replace("\n", "\r\n"),
    "title.csv": "Reviews, 2026 export\n\n" + as_csv() + "\n,,,,\n",
    "headers.csv": as_csv((" ID", "Text ", "LABEL", "Photos", "Split")),
    "decimals.csv": as_csv().replace(",5,", ",5.0,").replace("valid", " Dev"),
    "pipes.csv": as_csv(lists="|".join),
    "commas.csv": as_csv(lists=", ".join),
    "python-lists.csv": as_csv(lists=repr),
    "numpy-lists.csv": as_csv(lists=lambda cell: str(np.array(cell))),
    "backslashes.csv": as_csv(lists=lambda cell: ";".join(cell).replace("/", "\\")),
    "lines.jsonl": "\ufeff"
    + JSONL.replace("\n{", "\r\n\r\n{").replace(": 5", ': "5"').replace(": 1,", ": 1.0,"),
    "lines.json": JSONL,
    "array.json": json.dumps(CLEAN, indent=1),
    "t.jsonl.gz": gzip.compress(JSONL.encode()),
    "t.csv.xz": lzma.compress(as_csv().encode()),
    "t.zip": zipped(as_csv()),
    "t.parquet": pd.DataFrame(CLEAN).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    (tmp_path / name).write_bytes(
        SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    )
    assert meaning(read(tmp_path / name)) == expected(tmp_path)


def test_frames_parts_and_s3_give_the_clean_rows(tmp_path, bucket, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(CLEAN)
    frame.to_parquet(tmp_path / "parts", partition_cols=["split"])
    (tmp_path / "parts" / "_SUCCESS").touch()
    for source in (frame, frame.astype({"label": float}), pa.Table.from_pylist(CLEAN), "parts"):
        assert meaning(read(source)) == expected(tmp_path)
    storage.write_bytes(f"{bucket}/a/t.csv.gz", gzip.compress(as_csv().encode()))
    assert meaning(read(f"{bucket}/a/t.csv.gz")) == expected(f"{bucket}/a")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_bytes(as_csv().encode(encoding))
    with pytest.raises(InputError, match=r"t\.csv is not UTF-8.*--encoding"):
        read(path)
    assert meaning(read(path, encoding=encoding)) == expected(tmp_path)


def test_a_column_that_starts_late_is_read(table):
    rows = [{"text": "a", "label": 1}] * 50_000 + [{"text": "b", "label": 2, "photos": ["/x.jpg"]}]
    last = read(table(rows))[-1]
    assert (last.id, last.photos) == ("50000", ("/x.jpg",))


@given(
    st.lists(
        st.text(
            st.characters(
                codec="utf-8", categories=["L", "N", "P", "Zs"], include_characters='\n\t",;'
            )
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_csv(tmp_path_factory, texts, delimiter):
    with open(
        path := tmp_path_factory.mktemp("csv") / "t.csv", "w", newline="", encoding="utf-8"
    ) as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("text", "label"), *((text, 1) for text in texts)]
        )
    assert [row.text for row in read(path)] == [cells.text(text) for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "txt,label\na,1\n", r"no column 'text'.*--column text=NAME.*'txt'"),
        ("t.csv", "text,label\na,1\nb, with a comma,2\n", "line 3 has 3 cells"),
        ("t.csv", 'text,label\na,1\n"never closed,2\nc,3\n', "line 3 has a stray quote"),
        ("t.csv", "text,label,Text\na,1,b\n", "two columns named 'text'"),
        ("t.csv", "text,label,split\na,1,trian\n", "line 2: split is 'trian'"),
        ("t.csv", "text,label\n", "has no rows"),
        ("t.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 2 is not JSON"),
        ("t.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1: label must be one value"),
        (
            "t.jsonl",
            json.dumps({"text": "a" * 100_001, "label": 1}),
            "line 1: text has 100,001 characters",
        ),
        ("t.parquet", "PAR1", r"t\.parquet cannot be read"),
        ("t.xlsx", "PK", "is not a table"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_table_is_named_with_its_row(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_columns_can_be_mapped(table):
    (row,) = read(
        table([{"Body": "a", "stars": 3, "text": "no"}]), columns={"text": "body", "label": "stars"}
    )
    assert (row.text, row.labels) == ("a", ("3",))


@pytest.mark.parametrize(
    ("saved", "meant"),
    [
        (["Sky, wine glass", "sea"], [("sky", "wine glass"), ("sea",)]),
        (["sky sea", "sea sun sand", ""], [("sky", "sea"), ("sea", "sun", "sand"), ()]),
        (["wine glass", "sea", "sky"], [("wine glass",), ("sea",), ("sky",)]),
        (['{sky,"wine glass"}', "[]"], [("sky", "wine glass"), ()]),
    ],
)
def test_tags_as_delimited_text(table, saved, meant):
    assert [
        row.tags
        for row in read(table([{"photo": "a.jpg", "tags": tags} for tags in saved]), "dman")
    ] == meant


def test_labels_match_in_any_case_and_keep_their_commonest_spelling():
    rows = [
        Row("", "", labels=(name,))
        for name in ("positive", "Positive", "Positive", "Negative", "new")
    ]
    assert label_names(rows[:4]) == ["Negative", "Positive"]
    assert targets.class_numbers(rows, ["Negative", "Positive"]).tolist() == [1, 1, 1, 0, 2]
    assert label_names([Row("", "", labels=(name,)) for name in ("10", "9", "-1")]) == [
        "-1",
        "9",
        "10",
    ]


@given(st.lists(st.integers(0, 60), min_size=3, max_size=80).filter(lambda ns: len(set(ns)) > 2))
def test_the_hashed_split_keeps_duplicates_together_in_any_order(numbers):
    rows = [
        Row("", str(place), ("Review  {}", "review {}")[place % 2].format(n))
        for place, n in enumerate(numbers)
    ]
    sides = splits.assign(rows, {})
    assert set(sides) == {"train", "valid", "test"}
    assert len(set(zip(numbers, sides, strict=True))) == len(set(numbers))
    assert (splits.assign(rows[::-1], {})[::-1] == sides).all()


def test_a_split_with_no_valid_rows_takes_them_from_train_and_a_gap_is_named():
    rows = [
        Row(f"row {n}", "", f"text {n}", split="test" if n < 50 else "train") for n in range(1050)
    ]
    sides = splits.assign(rows, {})
    assert (sides[:50] == "test").all() and 70 < (sides == "valid").sum() < 130
    rows[60].split = ""
    with pytest.raises(InputError, match="row 60 has no split"):
        splits.assign(rows, {})


def test_what_spreadsheets_leave_among_stars_is_no_class(table, capsys):
    stars = ["5", "5E+00", "５", "5,0", "NA", "#DIV/0!", "NaN", None]
    rows = [{"text": "a", "label": label} for label in stars] + [
        {"text": "", "label": 5},
        {"text": "", "label": 25},
    ]
    assert [row.labels for row in targets.labelled(read(table(rows)))] == [("5",)] * 5
    assert (
        "Left out 5 row(s) without a label, such as table.jsonl, line 5" in capsys.readouterr().err
    )


def test_a_remembered_column_is_a_fallback():
    roles = recipe_named("vistanet").roles

    def text_of(row, **columns):
        reading = Reading(columns).for_model({"text": "body", "id": "key"}, reads_photos=True)
        return read_rows([row], roles.to_predict(reading))[0].text

    assert text_of({"body": "remembered", "text": "ordinary"}) == "remembered"
    assert text_of({"text": "ordinary"}) == "ordinary"
    assert text_of({"body": "remembered", "note": "named"}, text="note") == "named"
    with pytest.raises(InputError, match="no column 'note'"):
        text_of({"body": "remembered"}, text="note")


def test_a_stray_word_among_stars_is_named_and_does_not_make_na_a_class(table, capsys):
    rows = [{"text": "a", "label": label} for label in [1, 5] * 10 + ["about 4", "<NA>"]]
    assert label_names(targets.labelled(read(table(rows)))) == ["1", "5", "about 4"]
    assert "such as 'about 4' at table.jsonl, line 21" in capsys.readouterr().err


def test_a_long_cell_is_read_and_the_callers_own_limit_on_cells_stays(tmp_path):
    limit = csv.field_size_limit()
    (tmp_path / "long.csv").write_text(f"text,label,unread\nFine,5,{'x' * (limit + 1)}\n")
    assert [row.text for row in read(tmp_path / "long.csv")] == ["Fine"]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "names", [("trainset", "eval", "testset"), ("trainData", "devSet", "test")]
)
def test_a_parts_name_may_run_into_set_or_data(tmp_path, names):
    for name in names:
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{name},1\n")
    sides = {row.text: row.split for row in read(tmp_path)}
    assert [sides[name] for name in names] == ["train", "valid", "test"]


def test_markup_that_holds_no_words_is_not_read_as_any():
    text = '<input type="hidden" value=""/>Fine<!-- ad --><img src="a.png"><pre>cake</pre>'
    assert [row.text for row in read([{"text": text, "label": 1}])] == ["Fine\ncake"]
