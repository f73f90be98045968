"""The MLflow pyfunc. Photos arrive as base64; no path or URL in a request is ever opened."""

import base64
import binascii
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Map, Schema

from vistaray.models.devices import CPU, best_device
from vistaray.models.errors import InputError
from vistaray.pipelines.inference.saved import read_bundle
from vistaray.pipelines.inputs import cells
from vistaray.pipelines.inputs.tables import Reading, Row, stream_rows
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, batched

MAX_ROWS = 1000
MAX_PHOTO_BYTES = 100_000_000  # in a whole request


def _served_type(kind: pa.DataType) -> Any:
    if pa.types.is_string(kind):
        return DataType.string
    if pa.types.is_floating(kind):
        return DataType.double
    if pa.types.is_list(kind):
        return Array(_served_type(kind.value_type))
    return Map(DataType.double)  # scores by name


def signature(bundle: Bundle) -> ModelSignature:
    """Lists are `AnyType` so that they can also come as delimited text, as in CSV."""
    roles = bundle.recipe.roles
    inputs = [ColSpec(DataType.string, roles.needed)]
    inputs += [ColSpec(AnyType(), role, required=False) for role in roles.more_inputs]
    inputs.append(ColSpec(DataType.string, "id", required=False))
    columns = [column for column in bundle.predictor(CPU).schema() if column.name != "note"]
    outputs = [ColSpec(_served_type(column.type), column.name) for column in columns]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]))


def _decoded(cell: Any) -> tuple[bytes, ...]:
    if isinstance(cell, str):
        cell = re.sub(r"data:[\w/.+-]*;base64,", "", cell)
    items = cells.items(cell, re.compile("[|;,]").split)
    given = (item if isinstance(item, bytes) else cells.string(item) for item in items)
    try:
        return tuple(
            item
            if isinstance(item, bytes)
            else base64.b64decode("".join(item.rpartition(";base64,")[2].split()), validate=True)
            for item in given
            if item
        )
    except (binascii.Error, ValueError):
        raise ValueError(
            "is not base64. Send the file's bytes; paths and URLs are not opened"
        ) from None


class Served:
    def __init__(self, bundle: Bundle) -> None:
        self.predictor = bundle.predictor(best_device())
        self.needed = bundle.recipe.roles.needed
        self.columns = bundle.recipe.roles.to_predict(Reading())
        self.photo_field = "photo" if self.needed == "photo" else "photos"
        # Each thread that runs torch gets its own OpenMP team, and with more than one team they all
        # slow down. So the server's threads hand their rows to this one.
        self.thread = ThreadPoolExecutor(1)
        self.thread.submit(self.predictor.warm_up).result()

    def _rows(self, frame: pd.DataFrame) -> list[Row]:
        if len(frame) > MAX_ROWS:
            raise InputError(f"The request has {len(frame):,} rows; the limit is {MAX_ROWS:,}.")
        rows = list(stream_rows(frame, self.columns, photos=_decoded))
        if sum(len(photo) for row in rows for photo in row.photos) > MAX_PHOTO_BYTES:
            raise InputError(
                f"{self.photo_field}: the limit is {MAX_PHOTO_BYTES // 10**6} MB a request."
            )
        for row in rows:
            if self.needed == "photo" and not row.photos:
                raise InputError(f"{row.where}: photo is empty.")
        return rows

    def _answer(self, rows: list[Row]) -> Answers:
        answers = self.thread.submit(self.predictor.answer, rows).result()
        for row in rows:
            for _, reason in answers.failures([row]):
                raise InputError(f"{row.where}: {self.photo_field} cannot be read: {reason}.")
        return answers

    def predict(self, frame: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            parts = [
                self._answer(rows) for rows in batched(self._rows(frame), self.predictor.chunk)
            ]
        except InputError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        records = [record for answers in parts for record in self.predictor.records(answers)]
        return pd.DataFrame(records, columns=self.predictor.schema().names[:-1])


def _accept_every_shape(server: Any, ours: Schema) -> None:
    """MLflow's server stacks `instances` with NumPy, which fails when rows have different numbers
    of photos, and takes `inputs` given as columns for one row. For this model, both become rows."""
    parse = server.parse_tf_serving_input

    def as_frame(body: dict[str, Any], schema: Schema | None = None) -> Any:
        if schema != ours:
            return parse(body, schema=schema)
        needed, given = ours.input_names()[0], body.get("instances", body.get("inputs"))
        if not (isinstance(given, dict) and isinstance(given.get(needed), list)):
            items = given if isinstance(given, list) else [given]
            given = [item if isinstance(item, dict) else {needed: item} for item in items]
        try:
            frame = pd.DataFrame(given, dtype=object)
        except ValueError:
            raise MlflowException.invalid_parameter_value(
                f"Each of {[*given]} needs one value a row."
            ) from None
        return frame.assign(id=frame["id"].map(cells.string)) if "id" in frame else frame

    server.parse_tf_serving_input = as_frame


def _load_pyfunc(folder: str) -> Served:
    bundle = read_bundle(folder)
    if server := sys.modules.get("mlflow.pyfunc.scoring_server"):
        _accept_every_shape(server, signature(bundle).inputs)
    return Served(bundle)
