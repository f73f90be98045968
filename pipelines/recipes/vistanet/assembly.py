"""Rows as the network reads them. Training and prediction both come through here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.specs import TextSpec
from vistaray.models.encoders.text import Tokens
from vistaray.models.ragged import numbered
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import PHOTOS, Reviews
from vistaray.pipelines.inputs.tables import Row
from vistaray.pipelines.recipes.vistanet.sentences import Sentences

# Prediction has its features in arrays. Training has only their places in the store.
FeaturesT = TypeVar("FeaturesT")


class Assembler:
    def __init__(
        self,
        config: VistaNetConfig,
        vocabulary: Sequence[str],
        text_encoders: Sequence[Frozen[TextSpec]],
    ) -> None:
        self.config = config
        self.term_numbers = {term: number for number, term in enumerate(vocabulary)}
        self.tokens = Tokens(text_encoders[0].spec) if config.reader == "tuned" else None

    def readable_photos(self, row: Row, keys: Mapping[Any, str]) -> list[Any]:
        """The photos in a row's slots. `keys` has the key of each readable photo's content."""
        return [photo for photo in row.photos[: self.config.max_photos] if photo in keys]

    def __call__(
        self,
        rows: Sequence[Row],
        sentences: Sentences,
        keys: Mapping[Any, str],
        photo_features: Callable[[list[str]], FeaturesT],
        sentence_features: Callable[[list[str]], Iterable[FeaturesT]],
    ) -> tuple[Reviews, dict[str, FeaturesT]]:
        """The reviews, and the features that their numbers point into.

        `photo_features` is asked for those of some keys, and `sentence_features` for each
        encoder's features of some sentences.
        """
        keys_by_row = ([keys[photo] for photo in self.readable_photos(row, keys)] for row in rows)
        distinct_keys, photos = numbered(keys_by_row)
        features = {}
        if distinct_keys:
            features[PHOTOS] = photo_features(distinct_keys)
        if self.config.reader == "frozen":
            for number, encoded in enumerate(sentence_features(sentences.distinct)):
                features[f"text{number}"] = encoded
        terms = sentences.terms(self.term_numbers, self.tokens)
        return Reviews(sentences.of_review, terms, photos), features
