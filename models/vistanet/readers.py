"""Three ways to turn each of a batch's S sentences into a vector for each head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.devices import send
from vistaray.models.encoders.text import build_transformer, mean_states
from vistaray.models.kernels.gru import BiGRU
from vistaray.models.kernels.linear import Linear
from vistaray.models.layers import Dropout, Standardize, segment_sum
from vistaray.models.vistanet.attention import Pool
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Batch, Shape

GRAM_SIZE = 16


class WordReader(nn.Module):
    """The paper's: a GRU over words, attention, then a GRU over the sentences."""

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.width, self.heads = 2 * config.hidden_size, config.heads
        self.words = nn.Embedding(shape.terms, shape.word_size)
        nn.init.uniform_(self.words.weight, -0.5, 0.5)
        self.word_gru = BiGRU(shape.word_size, config.hidden_size)
        self.pool = Pool(self.width, 0 if config.attention == "none" else config.attention_size)
        self.dropout = Dropout(config.dropout)
        self.sentence_gru = BiGRU(self.width, config.hidden_size) if config.hierarchy else None

    def forward(self, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
        x = self.words(batch.terms)
        h = self.word_gru(x, batch.packing(batch.term_lists), batch.term_rows)  # [T, 2H]
        s, alpha = self.pool(h, batch.sentence_of_term, len(batch.term_lists))  # [S, 2H]
        if self.sentence_gru:
            s = self.sentence_gru(self.dropout(s), batch.packing(batch.sentence_lists))
        return [s] * self.heads, alpha


class _GramTable(nn.EmbeddingBag):
    lr_factor = 10.0  # a row starts at zero and is in few batches


class Grams(nn.Module):
    """A TF-IDF bag of n-grams, embedded. It learns words and scripts that the encoders lack."""

    idf: Tensor

    def __init__(self, terms: int, width: int) -> None:
        super().__init__()
        self.table = _GramTable(terms, GRAM_SIZE, mode="sum", include_last_offset=True)
        nn.init.zeros_(self.table.weight)
        self.widen = nn.Linear(GRAM_SIZE, width)
        self.register_buffer("idf", torch.ones(terms))

    def forward(self, batch: Batch) -> Tensor:
        terms, owners = batch.terms[batch.term_rows], batch.sentence_of_term
        weights = self.idf[terms]
        length = segment_sum(weights**2, owners, len(batch.term_lists)).sqrt()
        offsets = send(batch.term_lists.offsets, terms.device)
        return self.widen(self.table(terms, offsets, weights / length[owners]))


class Adapter(nn.Module):
    """From an encoder's features to each head's own vector, in one product."""

    def __init__(self, config: VistaNetConfig, width: int) -> None:
        super().__init__()
        self.size, self.dropout = config.hidden_size, Dropout(config.dropout)
        self.project = Linear(width, config.heads * self.size)

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(F.gelu(self.project(self.dropout(x))).split(self.size, 1))


class FrozenReader(nn.Module):
    """Stored features from pretrained encoders. One more head reads n-grams and nothing else."""

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.width, self.heads = config.hidden_size, config.heads + 1
        self.standardize = Standardize(shape.sentence_width)
        self.adapter = Adapter(config, shape.sentence_width)
        self.grams = Grams(shape.terms, self.width)

    def forward(self, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
        views = self.adapter(self.standardize(batch.sentence_features))
        return [*views, self.grams(batch)], None


class TunedReader(nn.Module):
    """A pretrained encoder that trains with the rest, at its own learning rate."""

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.width, self.heads = config.hidden_size, config.heads
        rates = {k: min(v, config.dropout) for k, v in _dropouts(shape.transformer or {}).items()}
        self.transformer = build_transformer((shape.transformer or {}) | rates)
        self.transformer.lr_factor = config.encoder_lr / config.lr
        self.norm = nn.LayerNorm(2 * self.transformer.config.hidden_size, elementwise_affine=False)
        self.adapter = Adapter(config, 2 * self.transformer.config.hidden_size)

    def forward(self, batch: Batch) -> tuple[list[Tensor], Tensor | None]:
        states = mean_states(self.transformer, batch.term_lists, batch.slots.device)
        return self.adapter(self.norm(states)), None


def _dropouts(settings: dict[str, Any]) -> dict[str, float]:
    return {k: v for k, v in settings.items() if "dropout" in k and isinstance(v, float)}


READERS: dict[str, type[WordReader | FrozenReader | TunedReader]] = {
    "words": WordReader,
    "frozen": FrozenReader,
    "tuned": TunedReader,
}
