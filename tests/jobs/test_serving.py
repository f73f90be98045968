import base64
import io
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import urllib3
from PIL import Image

import vistaray
from tests.support import folder_of, free_port, numbers, read_rows, running, wait_for


@contextmanager
def served(uri, store):
    url = f"http://127.0.0.1:{(port := free_port())}"
    path = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with running(
        [
            "mlflow",
            "models",
            "serve",
            "-m",
            folder_of(uri, store),
            "--env-manager",
            "local",
            "-p",
            port,
        ],
        env=path,
    ):
        wait_for(
            lambda: urllib3.request("GET", f"{url}/ping", retries=False).status == 200,
            ignoring=urllib3.exceptions.HTTPError,
        )
        yield lambda **body: urllib3.request("POST", f"{url}/invocations", timeout=120, **body)


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def blank(kind, width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), kind)
    return base64.b64encode(file.getvalue()).decode()


def shapes(records):
    frame = pd.DataFrame(records)
    listed = frame.map(lambda cell: "|".join(cell) if isinstance(cell, list) else cell)
    yield {"json": {"dataframe_records": records}}
    yield {"json": {"dataframe_split": frame.to_dict("split", index=False)}}
    yield {"json": {"instances": records}}
    yield {"json": {"inputs": records}}
    yield {"json": {"inputs": frame.to_dict("list")}}
    yield {"body": listed.to_csv(index=False), "headers": {"Content-Type": "text/csv"}}
    yield {
        "body": frame.to_parquet(),
        "headers": {"Content-Type": "application/vnd.apache.parquet"},
    }


def assert_refused(post, record, field):
    for shape in ("dataframe_records", "inputs"):
        response = post(json={shape: record if isinstance(record, list) else [record]})
        assert (
            response.status == 400 and field in response.json()["message"].rpartition("Error:")[2]
        ), response.data[-400:]


def test_vistanet_in_every_request_shape(vistanet, reviews, store):
    rows = [{key: row[key] for key in ("id", "text", "photos")} for row in read_rows(reviews)[:3]]
    rows[0]["id"], rows[1]["photos"], rows[2]["photos"] = (
        "007",
        [],
        rows[2]["photos"] + rows[0]["photos"],
    )
    expected = vistaray.load(vistanet.model_uri, storage=store).predict(rows).to_dict("records")
    with served(vistanet.model_uri, store) as post:
        for shape in shapes([row | {"photos": [*map(encoded, row["photos"])]} for row in rows]):
            answer = post(**shape).json()
            assert [(row["id"], row["label"]) for row in answer["predictions"]] == [
                (row["id"], row["label"]) for row in expected
            ]
            np.testing.assert_allclose(
                numbers(answer["predictions"], "probabilities"),
                numbers(expected, "probabilities"),
                atol=1e-5,
            )
        for body in (
            {"inputs": {"text": rows[1]["text"], "id": 5}},
            {"dataframe_records": [{"text": rows[1]["text"], "id": 5}]},
        ):
            (alone,) = post(json=body).json()["predictions"]
            assert alone["id"] == "5" and alone["probabilities"] == pytest.approx(
                expected[1]["probabilities"], abs=2e-4
            )
        assert_refused(post, rows[0], "photos")  # a path that exists on the server
        assert_refused(post, {"text": "a", "photos": [encoded(__file__)]}, "photos")
        assert_refused(post, {"body": "a"}, "text")
        assert_refused(post, {"text": "a" * 100_001}, "text")
        assert_refused(post, [{"text": "a"}] * 1001, "limit is 1,000")

        photo = encoded(rows[0]["photos"][0])
        for shape in shapes([{"text": rows[0]["text"], "photo": photo}]):
            (answer,) = post(**shape).json()["predictions"]
            assert answer["probabilities"] == pytest.approx(expected[0]["probabilities"], abs=2e-4)
        assert_refused(post, {"text": "a", "snaps": [photo]}, "snaps")

        assert_refused(post, {"text": "a", "photos": [blank("PNG", 12_000, 12_000)]}, "megapixels")
        assert_refused(post, [{"text": "a", "photo": blank("PNG", 4000, 3000)}] * 5, "megapixels")
        from_phones = [{"text": "a", "photo": blank("JPEG", 8000, 6000)}] * 20
        assert len(post(json={"inputs": from_phones}).json()["predictions"]) == 20


def test_dman_in_every_request_shape(dman, social, store):
    rows = [{key: row[key] for key in ("photo", "tags")} for row in read_rows(social)[:3]]
    expected = vistaray.load(dman.model_uri, storage=store).predict(rows).to_dict("records")
    with served(dman.model_uri, store) as post:
        for shape in shapes([row | {"photo": encoded(row["photo"])} for row in rows]):
            answer = post(**shape).json()["predictions"]
            for key in ("tags", "labels"):
                np.testing.assert_allclose(numbers(answer, key), numbers(expected, key), atol=1e-5)
        listed = {"photos": [encoded(rows[0]["photo"])], "tags": rows[0]["tags"]}
        (answer,) = post(json={"dataframe_records": [listed]}).json()["predictions"]
        assert answer["labels"] == pytest.approx(expected[0]["labels"], abs=2e-4)
        assert_refused(post, rows[0], "photo")
        assert_refused(post, {"photo": "http://127.0.0.1:1/a.jpg"}, "photo")
        assert_refused(post, {"photo": ""}, "photo")
