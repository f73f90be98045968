"""Tables that are easy to read wrongly without any error."""

import base64
import csv
import itertools

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vistaray
from tests.support import write_rows
from vistaray import InputError
from vistaray.pipelines.inputs import cells, ids, targets
from vistaray.pipelines.inputs.tables import Reading, Row, read_rows, stream_rows
from vistaray.pipelines.recipes import recipe_named
from vistaray.pipelines.storage.outputs import output_apart_from

WORDS = ("dog", "cat", "sky", "sea", "sun", "car")
TRIPLES = list(itertools.combinations(WORDS, 3))


def trained(source, model="vistanet", **columns):
    return read_rows(source, recipe_named(model).roles.to_train(Reading(columns)))


def streamed(source, model="vistanet", reading=None):
    return list(stream_rows(source, recipe_named(model).roles.to_predict(reading or Reading())))


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return save


def tagged(column):
    return [{"photo": "a.jpg", "tags": cell} for cell in column]


def known_tags(rows, vocabulary):
    numbers = targets.tag_numbers(rows, vocabulary)
    return [tuple(vocabulary[n] for n in numbers[place]) for place in range(len(rows))]


# Rows


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.csv", 'text\na\n""\n\ntext\nb\n""\n\n', ["a", "", "text", "b"]),
        ("t.csv", "text,x\na,1\n,\n  \ntext,x\nb,1\n,\n,\n", ["a", "", "text", "b"]),
        ("t.tsv", "text\tx\na\t1\n\t\nb\t1\n\t\n", ["a", "", "b"]),
        ("t.jsonl", '{"text": "a"}\n{}\n\n{"text": "b"}\n{"x": 1}\n{}\n', ["a", "", "b", ""]),
    ],
)
def test_an_empty_row_keeps_its_place_and_number(saved, name, content, texts):
    rows = streamed(saved(content, name))
    assert [(row.id, row.text) for row in rows] == [(str(n), t) for n, t in enumerate(texts)]


def test_training_learns_nothing_from_an_empty_row_or_a_repeated_header(saved):
    header = "photo,tags,split\n"
    rows = trained(saved(f"{header}a.jpg,x,train\n,,\n{header}b.jpg,y,test\n"), "dman")
    assert [(row.id, row.tags) for row in rows] == [("0", ("x",)), ("3", ("y",))]
    rows = targets.labelled(trained(saved("text,label\na,1\ntext,label\nb,2\n")))
    assert [row.labels for row in rows] == [("1",), ("2",)]


@pytest.mark.parametrize(
    "texts",
    [['"Best pie', "plain", 'It was 12"'], ['"Fresh" it was not', '"Great"'], ['"', "a", '"']],
)
@pytest.mark.parametrize("line", ["{label}\t{text}\n", "{text}\t{label}\r\n"])
def test_quotes_in_a_bare_tsv_are_text(saved, texts, line):
    lines = [line.format(label=1, text=text) for text in texts]
    path = saved(line.format(label="label", text="text") + "".join(lines), "t.tsv")
    assert [row.text for row in trained(path)] == texts


@pytest.mark.parametrize("columns", [["text"], ["label", "text"]])
@pytest.mark.parametrize("texts", [['She said "hi"', '"Great"'], ["two\nlines", "a\ttab"]])
def test_a_quoted_tsv_is_unquoted(tmp_path, texts, columns):
    frame = pd.DataFrame({"label": 1, "text": texts})[columns]
    frame.to_csv(tmp_path / "t.tsv", sep="\t", index=False, quoting=csv.QUOTE_MINIMAL)
    assert [row.text for row in streamed(tmp_path / "t.tsv")] == texts


# Tags


@pytest.mark.parametrize("spelling", [list, repr])
def test_an_item_of_a_list_is_never_divided(spelling):
    names = [f"{colour} {thing}" for colour in ("red", "blue", "green") for thing in ("car", "bus")]
    table = [{"photo": "a.jpg", "tags": spelling([n]), "labels": spelling([n])} for n in names]
    assert [(row.tags, row.labels) for row in trained(table, "dman")] == [
        ((name,), (name,)) for name in names
    ]
    assert known_tags(streamed(table[:1], "dman"), ["red", "car"]) == [()]


@pytest.mark.parametrize(
    "spellings",
    [
        ["{} {} {}"],
        ["#{}#{}#{}"],
        ["{} {} {}", "#{} #{} #{}"],
        ["#{}, #{}, #{}"],
        ["{} {} {}"] * 9 + ["{}, {}, {}", "{} {},{}", "{}|{}|{}"],
    ],
)
def test_tags_are_divided_alike_in_training_and_prediction(spellings, capsys):
    forms = itertools.cycle(spellings)
    table = tagged(next(forms).format(*triple) for triple in TRIPLES)
    rows = trained(table, "dman")
    assert [row.tags for row in rows] == TRIPLES
    assert "The tags are divided on" in capsys.readouterr().err
    for row, alone in zip(rows, table, strict=True):
        assert known_tags(streamed([alone], "dman"), WORDS) == [row.tags]


def test_one_odd_cell_adds_at_most_one_tag():
    table = tagged([*map(" ".join, TRIPLES), "sea sun paris,france"])
    rows = trained(table, "dman")
    vocabulary = targets.common_tags(rows, 100)
    assert set(vocabulary) == {*WORDS, "paris,france"}
    assert known_tags(rows, vocabulary) == [row.tags for row in rows]


def test_phrases_stay_whole_in_a_column_with_commas():
    column = ["golden retriever", "great dane", "border collie"] * 20 + ["great dane, park"]
    vocabulary = targets.common_tags(trained(tagged(column), "dman"), 100)
    assert set(vocabulary) == {"golden retriever", "great dane", "border collie", "park"}


def test_a_model_that_learned_hashtags_or_padded_classes_still_knows_them():
    rows = streamed(tagged(["#sky #sea", "sea", "#dog#park", ["#Sky"], "c#", "NA"]), "dman")
    assert known_tags(rows, ["sky", "#sky", "#sea", "#dog#park", "c#", "na"]) == [
        ("#sky", "#sea"),
        ("#sea",),
        ("#dog#park",),
        ("#sky",),
        ("c#",),
        (),
    ]
    stars = [Row("", "", labels=(name,)) for name in ("4.5", "1.5", "2")]
    assert targets.class_numbers(stars, ["1,5", "4.50"]).tolist() == [1, 0, 2]


# Links


def test_links_by_another_column_do_not_fall_on_row_numbers():
    table = [{"photo_id": n + 1, "album": n % 2, "photo": "a.jpg", "tags": "a"} for n in range(9)]
    links = [{"source": 1, "target": 2}, {"source": 3, "target": 4}]

    def check(table, links, **columns):
        ids.check_links(table, links, trained(table, "dman", **columns), Reading(columns))

    with pytest.raises(InputError, match="--column id=photo_id"):
        check(table, links)
    check(table, links, id="photo_id")
    check(table, links, id="none")
    check(tagged("a" * 9), links)
    with pytest.raises(InputError, match="there is no row '9'"):
        check(tagged("a" * 9), [{"source": 8, "target": 9}])
    with pytest.raises(InputError, match="row 2 has no id"):
        check([row | {"id": "x"} for row in table[:1]] + table[1:], links)


# Labels and text


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        *((cell, "4.5") for cell in ("4,5", "4.50", "4,50", " 4.500", 4.5, "４,５")),
        *((cell, "-0.5") for cell in ("-0,500", "-.5")),
        *((cell, cell) for cell in ("1,000", "10", "007", "1.2.0", "good, 4,5")),
    ],
)
def test_a_number_is_one_class_however_it_is_written(cell, name):
    assert trained([{"text": "a", "label": cell}])[0].labels == (name,)


def test_partition_folders_are_decoded(tmp_path):
    labels = ["very good", "so/so", "100%", None]
    pd.DataFrame({"text": "a", "label": labels}).to_parquet(
        tmp_path / "parts", partition_cols=["label"]
    )
    found = {row.labels for row in trained(tmp_path / "parts")}
    assert found == {("very good",), ("so/so",), ("100%",), ()}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Good.<br /><BR>Bad!", "Good.\n\nBad!"),
        ('<p class="x">One</p><p><b>Two</b> <a href="u?a=1&amp;b">go</a></p>', "One\n\nTwo go"),
        ("didn&#39;t &amp; &quot;caf&eacute;&#x22;&nbsp;!", 'didn\'t & "café" !'),
        ("a&lt;br /&gt;b &amp;quot; &lt;b&gt;", 'a\nb " <b>'),
        *((text, text) for text in ("I <3 AT&T; a<b and c>d", "u?a=1&copy=2 &notit;", "<script>")),
    ],
)
def test_markup_is_not_read_as_words(written, meant):
    (row,) = streamed([{"text": written}])
    assert (row.text, row.marked_up or row.text) == (meant, written)


@given(st.text(st.characters(codec="utf-8", exclude_characters="<&")))
def test_text_without_markup_is_unchanged(text):
    assert cells.prose(cells.text(text)) == cells.text(text)


# Photos

JPEG = b"\xff\xd8\xff\xe0" + bytes(60)


@pytest.mark.parametrize(
    "cell",
    [
        "p/a.JPG",
        "a.jpg|b.png",
        ["https://example.com/a.jpeg?w=2"],
        "https://example.com/image/123",
        [{"large_url": "https://example.com/a.jpg", "kind": "IMAGE"}],
        "[{'large_url': 'p/a.jpg'}]",
        {"bytes": JPEG, "path": None},
        base64.b64encode(JPEG).decode(),
    ],
    ids=lambda cell: str(cell)[:20],
)
@pytest.mark.parametrize("form", [list, pd.DataFrame, pa.Table.from_pylist])
def test_photos_in_an_unmapped_column_are_an_error_that_names_it(cell, form):
    rows = [{"text": "a", "label": 1, "images": None}] * 300
    table = form([*rows, {"text": "b", "label": 2, "images": cell}])
    for read in (trained, streamed):
        with pytest.raises(InputError, match=r"photos in 'images'.*--column photos=none"):
            read(table)
    assert len(trained(table, photos="none")) == 301
    assert len(streamed(table, reading=Reading().for_model({}, reads_photos=False))) == 301


def test_other_columns_are_not_taken_for_photos(saved):
    row = {"text": "a.jpg", "label": 1, "url": "https://example.com/r/1", "photo_count": 2}
    notes = [row | {"note": note} for note in ("see a.jpg", "fine", "good")]
    assert len(trained(notes)) == 3
    with_avatars = [row | {"avatar": "me.jpg"}, row | {"avatar": "me.jpg", "photos": ["/a.jpg"]}]
    assert [row.photos for row in trained(with_avatars)] == [(), ("/a.jpg",)]
    assert trained(with_avatars[:1], photo="avatar")[0].photos[0].endswith("/me.jpg")
    with pytest.raises(InputError, match=r"photos in 'file'.*--column photo=file\.$"):
        trained(saved("n;file;tags\n1;a.jpg;x\n"), "dman")


@pytest.mark.parametrize("cell", ["NA", "n/a", " NULL", "None", "nan", "#N/A", "-", ["NA"], "[NA]"])
def test_na_is_no_photo(cell, tmp_path):
    table = [{"text": f"text {n}", "label": n % 2, "photos": cell} for n in range(30)]
    assert {row.photos for row in streamed(table)} == {()}
    report = vistaray.train("vistanet", table, dry_run=True, storage=tmp_path)
    assert report.photos == {"reachable": 0, "unreadable": 0}


def test_a_comparisons_dry_run_reads_the_photos_that_its_preset_would(tmp_path):
    """`paper` reads three photos of a review, and `default` eight."""
    photos = [f"{tmp_path}/absent-{n}.jpg" for n in range(5)]
    table = [{"text": f"text {n}", "label": n % 2, "photos": []} for n in range(30)]
    table[0]["photos"] = photos
    compared = vistaray.compare("vistanet", table, dry_run=True, storage=tmp_path)
    trained = vistaray.train("vistanet", table, dry_run=True, storage=tmp_path)
    assert (compared.photos["unreadable"], trained.photos["unreadable"]) == (3, 5)


# Folders


def folder_of(tmp_path, names):
    for name in names:
        write_rows(tmp_path / "data" / name, [{"text": name, "label": 1}])
    return tmp_path / "data"


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl"),
        ("train-00000-of-00002.jsonl", "validation-00000-of-00001.jsonl", "test-00000.jsonl"),
        ("Train/part-0.jsonl", "val/dev_tools.jsonl", "test/dev_tools.jsonl"),
        ("yelp_train.v2.jsonl", "yelp_valid.jsonl", "a/Boston_test.jsonl"),
    ],
)
def test_the_names_of_parts_are_the_split(tmp_path, names):
    folder = folder_of(tmp_path, names)
    splits = {row.text: row.split for row in trained(folder)}
    assert [splits[name] for name in names] == ["train", "valid", "test"]
    assert {row.split for row in trained(folder, split="none")} == {""}


@pytest.mark.parametrize(
    "names",
    [
        ("train-0.jsonl", "train-1.jsonl"),
        ("train/a.jsonl", "bus/a.jsonl"),
        ("latest.jsonl", "contest.jsonl"),
        ("kind=train/a.jsonl", "kind=test/a.jsonl"),
    ],
)
def test_names_that_divide_nothing_are_no_split(tmp_path, names):
    assert {row.split for row in trained(folder_of(tmp_path, names))} == {""}


def test_a_part_without_a_split_is_named_and_a_split_column_comes_first(tmp_path):
    folder = folder_of(tmp_path, ["train.jsonl", "test.jsonl", "extra.jsonl"])
    with pytest.raises(InputError, match=r"extra\.jsonl is named for no split"):
        trained(folder)
    assert len(streamed(folder)) == 3
    for name in ("extra.jsonl", "train.jsonl"):
        write_rows(folder / name, [{"text": "a", "label": 1, "split": "valid"}])
    assert [row.split for row in trained(folder)] == ["valid", "test", "valid"]


@pytest.mark.parametrize("output", ["data/a.jsonl", "data/new.csv", "link/a.jsonl", "far.jsonl"])
def test_predictions_never_replace_or_join_the_parts_of_their_input(tmp_path, output):
    folder = folder_of(tmp_path, ["a.jsonl"])
    (tmp_path / "link").symlink_to(folder)
    (folder / "b.jsonl").symlink_to(write_rows(tmp_path / "far.jsonl", [{"text": "b"}]))
    with pytest.raises(InputError, match="is in the input folder"):
        vistaray.predict("models:/any/1", folder, output=tmp_path / output, storage=tmp_path)
    assert output_apart_from(folder, f"{folder}-2.csv", "--output") == f"{folder}-2.csv"
