"""The MLflow pyfunc. Every saved model names this module's `_load_pyfunc`."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Map, Schema

from vistaray.models.devices import CPU, best_device
from vistaray.models.errors import InputError
from vistaray.pipelines.inference.payload import as_frame, field_names, photo_field, request_rows
from vistaray.pipelines.inference.saved import read_bundle
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle
from vistaray.pipelines.recipes.predictor import Answers, batched
from vistaray.pipelines.runtime.process import own_process

SERVER = "mlflow.pyfunc.scoring_server"
SERVER_PROCESS = f"{SERVER}.app"  # only `mlflow models serve` imports it


def _served_type(kind: pa.DataType) -> DataType | Array | Map:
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
    inputs: dict[str, ColSpec] = {}
    for role, names in field_names(bundle).items():
        kind = AnyType() if role in roles.more_inputs else DataType.string
        required = role == roles.needed and names[0] == role
        for name in (names[0], role):
            inputs.setdefault(name, ColSpec(kind, name, required=required))
    columns = [column for column in bundle.predictor(CPU).schema() if column.name != "note"]
    outputs = [ColSpec(_served_type(column.type), column.name) for column in columns]
    return ModelSignature(Schema([*inputs.values()]), Schema([*outputs]))


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise MlflowException.invalid_parameter_value(str(error)) from None


class Served:
    def __init__(self, bundle: Bundle) -> None:
        self.predictor = bundle.predictor(best_device())
        # Each thread that runs torch gets its own OpenMP team, and with more than one team they all
        # slow down. So the server's threads hand their rows to this one.
        self.thread = ThreadPoolExecutor(1)
        self.thread.submit(self.predictor.warm_up).result()

    def _answer(self, rows: list[Row]) -> Answers:
        answers = self.thread.submit(self.predictor.answer, rows).result()
        field = photo_field(self.predictor.bundle)
        for row in rows:
            for _, reason in answers.failures([row]):
                raise InputError(f"{row.where}: {field} cannot be read: {reason}.")
        return answers

    def predict(self, request: Any, params: Any = None) -> pd.DataFrame:
        predictor = self.predictor
        with _as_bad_request():
            rows = request_rows(request, predictor)
            parts = [self._answer(some) for some in batched(rows, predictor.chunk)]
        records = [record for answers in parts for record in predictor.records(answers)]
        names = [name for name in predictor.schema().names if name != "note"]
        return pd.DataFrame(records, columns=names)


@cache
def _keep_every_field() -> None:
    """MLflow drops the fields that a signature does not name, so photos sent under another name
    would be lost without a word. Our models get a request whole, and check it themselves."""
    pyfunc: Any = import_module("mlflow.pyfunc")
    enforce = pyfunc._enforce_schema

    def enforce_for_others(data: Any, schema: Schema, flavor: str | None = None) -> Any:
        return data if flavor == __name__ else enforce(data, schema, flavor)

    pyfunc._enforce_schema = enforce_for_others


def _accept_every_shape(server: Any, ours: Schema | None, needed: list[str]) -> None:
    """MLflow's server stacks `instances` with NumPy, which fails when rows have different numbers
    of photos, and takes `inputs` given as columns for one row. For this model, both become rows."""
    parse = server.parse_tf_serving_input

    def parse_for_us(body: dict[str, Any], schema: Schema | None = None) -> Any:
        if schema != ours:
            return parse(body, schema=schema)
        with _as_bad_request():
            return as_frame(body.get("instances", body.get("inputs")), needed)

    server.parse_tf_serving_input = parse_for_us


def _load_pyfunc(folder: str) -> Served:
    if SERVER_PROCESS in sys.modules:
        own_process()
    bundle = read_bundle(folder)
    _keep_every_field()
    if server := sys.modules.get(SERVER):
        needed = field_names(bundle)[bundle.recipe.roles.needed]
        _accept_every_shape(server, Model.load(folder).get_input_schema(), needed)
    return Served(bundle)
