"""Reviews as sentences and terms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import sentencex

from vistaray.models.encoders.frozen import Frozen
from vistaray.models.encoders.specs import TextSpec
from vistaray.models.encoders.text import Tokens
from vistaray.models.ragged import Ragged, numbered
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.terms import UNKNOWN, grams, vocabulary, words

LEAST_GRAM_COUNT = 2  # an n-gram that occurs once could only learn its own review by heart


def split_sentences(text: str) -> list[str]:
    """Never empty. The English rules know the full stops of other scripts too."""
    pieces = (
        piece.strip() for line in text.splitlines() for piece in sentencex.segment("en", line)
    )
    return [piece for piece in pieces if piece] or [""]


@dataclass
class Sentences:
    config: VistaNetConfig
    distinct: list[str]
    of_review: Ragged
    dropped: np.ndarray  # [reviews]: whether sentences past `max_sentences` were left out

    @classmethod
    def of(cls, texts: Sequence[str], config: VistaNetConfig) -> "Sentences":
        dropped = np.zeros(len(texts), bool)

        def kept(number: int) -> list[str]:
            sentences = split_sentences(texts[number])
            dropped[number] = len(sentences) > config.max_sentences
            sentences = sentences[: config.max_sentences]
            return sentences if config.hierarchy else ["\n".join(sentences)]

        distinct, of_review = numbered(map(kept, range(len(texts))))
        return cls(config, distinct, of_review, dropped)

    def spelled(self, sentence: str) -> list[str]:
        """The words or n-grams that the model reads in a sentence."""
        if self.config.reader == "frozen":
            return grams(words(sentence))
        lines = sentence.split("\n")  # more than one only without `hierarchy`
        return [word for line in lines for word in words(line)[: self.config.max_words]]

    def vocabulary(self, reviews: np.ndarray) -> list[str]:
        if self.config.reader == "tuned":
            return []
        used, times = np.unique(self.of_review.take(reviews).values, return_counts=True)
        at_least = LEAST_GRAM_COUNT if self.config.reader == "frozen" else 1
        spelled = (
            self.spelled(self.distinct[number]) * count
            for number, count in zip(used, times.tolist(), strict=True)
        )
        return vocabulary(spelled, self.config.vocabulary_size, at_least)

    def terms(self, numbers: dict[str, int], tokens: Tokens | None) -> Ragged:
        """Each distinct sentence as an encoder's `tokens`, or by the vocabulary's `numbers`."""
        if tokens:
            return tokens(self.distinct)
        spelled = map(self.spelled, self.distinct)
        if self.config.reader == "frozen":
            return Ragged.of(
                [numbers[term] for term in terms if term in numbers] for terms in spelled
            )
        # The unknown word also stands for an empty sentence, as a GRU needs a word.
        return Ragged.of(
            [numbers.get(word, UNKNOWN) for word in terms] or [UNKNOWN] for terms in spelled
        )

    def reviews_cut(self, encoders: Sequence[Frozen[TextSpec]]) -> int:
        """How many reviews have text that the model does not read in full."""
        if encoders:
            too_long = Tokens(encoders[0].spec).cut(self.distinct)
        else:
            too_long = np.array(
                [len(self.spelled(text)) < len(words(text)) for text in self.distinct]
            )
        long_sentences = self.of_review.keep(too_long[self.of_review.values])
        return int((self.dropped | (long_sentences.lengths > 0)).sum())
