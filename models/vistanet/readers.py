"""Three ways to turn a batch's S sentences into vectors [S, heads, width].

Each reader returns those, and the weights of the words if it attends to them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.devices import send
from vistaray.models.encoders.text import build_transformer, mean_states
from vistaray.models.kernels.dropout import Dropout
from vistaray.models.kernels.gru import BiGRU
from vistaray.models.kernels.linear import Linear
from vistaray.models.layers import Standardize, segment_sum
from vistaray.models.vistanet.attention import Pool
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.models.vistanet.data import Batch, Shape

WORD_VECTOR_BOUND = 0.5  # the authors start a word that GloVe lacks uniformly within ± this
GRAM_SIZE = 16  # values for each n-gram: few, since a large table's every row is updated each step


class WordReader(nn.Module):
    """The paper's: a GRU over words, attention, then a GRU over the sentences."""

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.width = 2 * config.hidden_size
        self.heads = config.heads
        self.words = nn.Embedding(shape.terms, shape.word_size)
        nn.init.uniform_(self.words.weight, -WORD_VECTOR_BOUND, WORD_VECTOR_BOUND)
        self.word_gru = BiGRU(shape.word_size, config.hidden_size)
        self.pool = Pool(1, self.width, 0 if config.attention == "none" else config.attention_size)
        self.dropout = Dropout(config.dropout)
        self.sentence_gru = BiGRU(self.width, config.hidden_size) if config.hierarchy else None

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        x = self.words(batch.terms)
        h = self.word_gru(x, batch.packing(batch.term_lists), batch.term_rows)  # [T, width]
        s, alpha = self.pool(h[:, None], batch.sentence_of_term, len(batch.term_lists))
        s = s.squeeze(1)  # [S, width], which all heads share
        if self.sentence_gru:
            s = self.sentence_gru(self.dropout(s), batch.packing(batch.sentence_lists))
        return s[:, None].expand(-1, self.heads, -1), alpha.squeeze(1)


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
        terms = batch.terms[batch.term_rows]
        owners = batch.sentence_of_term
        weights = self.idf[terms]
        lengths = segment_sum(weights**2, owners, len(batch.term_lists)).sqrt()
        offsets = send(batch.term_lists.offsets, terms.device)
        bags = self.table(terms, offsets, weights / lengths[owners])
        return self.widen(bags)


class Adapter(nn.Module):
    """From an encoder's features to each head's own vector."""

    def __init__(self, config: VistaNetConfig, width: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.dropout = Dropout(config.dropout)
        self.project = Linear(width, config.heads * config.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        joined = F.gelu(self.project(self.dropout(x)))
        return joined.unflatten(1, (self.heads, -1))


class FrozenReader(nn.Module):
    """Stored features from pretrained encoders. One more head reads n-grams and nothing else."""

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.width = config.hidden_size
        self.standardize = Standardize(shape.sentence_width)
        self.adapter = Adapter(config, shape.sentence_width)
        self.grams = Grams(shape.terms, self.width)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        from_encoders = self.adapter(self.standardize(batch.sentence_features))
        from_grams = self.grams(batch)
        return torch.cat([from_encoders, from_grams[:, None]], 1), None


class TunedReader(nn.Module):
    """A pretrained encoder that trains with the rest, at its own learning rate."""

    def __init__(self, config: VistaNetConfig, shape: Shape) -> None:
        super().__init__()
        self.width = config.hidden_size
        settings = dict(shape.transformer or {})
        for name, value in settings.items():
            if "dropout" in name and isinstance(value, float):
                settings[name] = min(value, config.dropout)
        self.transformer = build_transformer(settings)
        self.transformer.lr_factor = config.encoder_lr / config.lr
        state_width = 2 * self.transformer.config.hidden_size  # `mean_states` joins two layers
        self.norm = nn.LayerNorm(state_width, elementwise_affine=False)
        self.adapter = Adapter(config, state_width)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        states = mean_states(self.transformer, batch.term_lists, batch.slots.device)
        return self.adapter(self.norm(states)), None


READERS: dict[str, type[WordReader | FrozenReader | TunedReader]] = {
    "words": WordReader,
    "frozen": FrozenReader,
    "tuned": TunedReader,
}
