"""The one prediction path, for evaluate, predict, explain, index and the served model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import torch

from vistaray.models.config import ConfigT
from vistaray.models.devices import CPU, send
from vistaray.models.encoders.photo import PhotoEncoder
from vistaray.models.metrics import Scores
from vistaray.models.task import NetworkT
from vistaray.pipelines import storage
from vistaray.pipelines.inputs import photos
from vistaray.pipelines.inputs.photos import Decoder, UnreadableError
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.bundle import Bundle, ShapeT

T = TypeVar("T")
PHOTOS_AT_ONCE = 256  # bounds the decoded pixels in memory
Source = str | bytes  # a photo's address or, in a request, the file itself
# For each photo, the key of its content and the encoder's input, or why there are none.
Loaded = dict[Source, tuple[str, np.ndarray] | UnreadableError]


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


@dataclass(frozen=True)
class Loader:
    """The part of predicting that needs no model, and so can run on other nodes."""

    decode: Decoder
    most: int  # of a row's photos that the model looks at
    allow_private: bool

    def sources(self, rows: Sequence[Row]) -> list[Source]:
        return list(dict.fromkeys(photo for row in rows for photo in row.photos[: self.most]))

    def __call__(self, sources: Sequence[Source]) -> Loaded:
        def load(source: Source) -> tuple[str, np.ndarray]:
            data = photos.fetch(source, self.allow_private)
            return storage.digest(data), self.decode(data)

        return dict(zip(sources, photos.each(load, sources, torch.get_num_threads()), strict=True))


@dataclass
class Answers:
    """A model's outputs for some rows. Each array has one entry a row."""

    rows: Sequence[Row]
    arrays: dict[str, np.ndarray]
    problems: dict[Source, str]  # why each unreadable photo is so
    keys: dict[Source, str]  # of each readable photo's content

    @classmethod
    def joined(cls, parts: Sequence["Answers"]) -> "Answers":
        arrays = {
            name: np.concatenate([part.arrays[name] for part in parts]) for name in parts[0].arrays
        }
        problems = {photo: why for part in parts for photo, why in part.problems.items()}
        keys = {photo: key for part in parts for photo, key in part.keys.items()}
        return cls([row for part in parts for row in part.rows], arrays, problems, keys)

    def only(self, mask: np.ndarray) -> "Answers":
        return self.take(np.flatnonzero(mask))

    def take(self, places: np.ndarray) -> "Answers":
        rows = [self.rows[place] for place in places.tolist()]
        arrays = {name: array[places] for name, array in self.arrays.items()}
        return Answers(rows, arrays, self.problems, self.keys)

    def failures(self, rows: Sequence[Row]) -> list[tuple[Any, str]]:
        return [(p, self.problems[p]) for row in rows for p in row.photos if p in self.problems]

    def note(self, row: Row) -> str | None:
        notes = (f"Could not read {storage.redacted(p)}: {why}" for p, why in self.failures([row]))
        return "; ".join(notes) or None


@dataclass(frozen=True)
class CommonScore:
    """A metric that is fair to each of several models that have answered the same rows."""

    metric: str
    counted: np.ndarray  # for each row, whether the metric counts it
    # From places of counted rows, with repeats, to each model's score. A bootstrap calls it often.
    of: Callable[[np.ndarray], list[float]]


@dataclass
class Photos:
    """Some rows' photos, encoded."""

    features: dict[str, np.ndarray] = field(default_factory=dict)  # for each of the outputs
    places: dict[Source, int] = field(default_factory=dict)  # of each readable one in `features`
    keys: dict[Source, str] = field(default_factory=dict)
    problems: dict[Source, str] = field(default_factory=dict)


class Predictor(ABC, Generic[ConfigT, ShapeT]):
    chunk: int  # rows to give `answer` at a time

    def __init__(
        self,
        bundle: Bundle[ConfigT, ShapeT],
        device: torch.device,
        allow_private: bool,
        outputs: Sequence[str],
        most_photos: int = 1,
    ) -> None:
        """`outputs` are those of the backbone that the model reads, for up to `most_photos` of a
        row's photos."""
        self.bundle = bundle
        self.config = bundle.config
        self.shape = bundle.shape
        self.device = device
        self.allow_private = allow_private
        self.outputs = outputs
        self.most_photos = most_photos if bundle.backbone else 0

    # Encoders and networks are built on first use: a driver that hands the work to Ray needs none.
    @cached_property
    def photo_encoder(self) -> PhotoEncoder:
        assert self.bundle.backbone
        return PhotoEncoder(self.bundle.backbone, self.outputs, self.device)

    def warm_up(self) -> None:
        """Build everything now, so that the first prediction is as quick as the rest."""
        self.answer([Row("", "")])
        if self.bundle.backbone:
            self.photo_encoder  # noqa: B018

    def _ready(self, network: NetworkT) -> NetworkT:
        """With the trained weights, on the device."""
        weights = {name: send(array, CPU) for name, array in self.bundle.weights.items()}
        network.load_state_dict(weights, assign=True)
        return network.eval().requires_grad_(False).to(self.device)

    @property
    def loader(self) -> Loader:
        if not self.bundle.backbone:
            return Loader(Decoder(0, None), 0, False)
        decode = Decoder.of(self.bundle.backbone.spec, self.outputs)
        return Loader(decode, self.most_photos, self.allow_private)

    def photos_of(self, row: Row) -> tuple[Any, ...]:
        """Those of a row's photos that the model looks at."""
        return row.photos[: self.most_photos]

    def trained_on(self, answers: Answers) -> np.ndarray:
        """For each row, whether training or validation saw it, or one like it."""
        rows = [replace(row, photos=self.photos_of(row)) for row in answers.rows]
        return self.bundle.memory.knows(rows, answers.keys)

    def _encode(self, rows: Sequence[Row], loaded: Loaded | None = None) -> Photos:
        """Features exactly as the store would hold them, float16 included."""
        found = Photos()
        parts = []
        loader = self.loader
        for sources in batched(loader.sources(rows), PHOTOS_AT_ONCE):
            ready = loaded or loader(sources)
            inputs = []
            for source in sources:
                photo = ready[source]
                if isinstance(photo, UnreadableError):
                    found.problems[source] = str(photo)
                    continue
                key, encoder_input = photo
                found.places[source] = len(found.places)
                found.keys[source] = key
                inputs.append(encoder_input)
            if inputs:
                parts.append(self.photo_encoder(inputs))
        if parts:
            found.features = {
                name: np.concatenate([p[name] for p in parts]) for name in self.outputs
            }
        return found

    @abstractmethod
    def answer(self, rows: Sequence[Row], loaded: Loaded | None = None) -> Answers:
        """The model's outputs, with the `problems` and `keys` of the photos that it looked at."""

    @abstractmethod
    def records(self, answers: Answers) -> list[dict[str, Any]]:
        """The rows that `predict` writes."""

    @abstractmethod
    def schema(self) -> pa.Schema:
        """Of `records`."""

    @abstractmethod
    def scores(self, answers: Answers) -> tuple[Scores, int]:
        """The scores, and how many rows they count."""

    @abstractmethod
    def summary(self) -> str:
        """What the model can answer with, in a few words."""
