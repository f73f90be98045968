"""Both papers' models as a competent user would write them, on the same weights as ours."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from vistaray.models.dman.links import Triplets
from vistaray.models.dman.task import DmanTask, Step
from vistaray.models.vistanet.data import Reviews

PHOTO_SLOTS = 4  # the paper's three photos, and one more for MEAN


def padded_batch(reviews: Reviews, rows: np.ndarray, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Words [B, S, T], their counts [B, S] and photos [B, 4, M], padded to this batch's longest."""
    texts = [[reviews.terms[sentence] for sentence in reviews.sentences[row]] for row in rows]
    most_sentences = max(map(len, texts))
    most_words = max(len(sentence) for text in texts for sentence in text)
    words = np.zeros((len(rows), most_sentences, most_words), np.int64)
    counts = np.zeros((len(rows), most_sentences), np.int64)
    photos = mean.cpu().repeat(len(rows), PHOTO_SLOTS, 1)
    for b, (row, text) in enumerate(zip(rows, texts, strict=True)):
        own = reviews.photos[row]
        photos[b, : len(own)] = torch.tensor(reviews.features["photos"][own])
        for s, sentence in enumerate(text):
            words[b, s, : len(sentence)] = sentence
            counts[b, s] = len(sentence)
    return torch.tensor(words).to(mean.device), torch.tensor(counts), photos.to(mean.device)


def _gru(layer: Any, x: Tensor, lengths: Tensor, packed: bool) -> Tensor:
    first = layer.first[:, None].expand(-1, len(x), -1).contiguous()
    if not packed:
        return layer.gru(x.transpose(0, 1), first)[0].transpose(0, 1)
    states = layer.gru(pack_padded_sequence(x, lengths, True, enforce_sorted=False), first)[0]
    return pad_packed_sequence(states, True, total_length=x.shape[1])[0]


def _pooled(scores: Tensor, real: Tensor, h: Tensor) -> Tensor:
    return torch.softmax(scores.masked_fill(~real, -1e9), -1) @ h


def _dense(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _score(part: Any, h: Tensor) -> Tensor:
    return _dense(part.context, torch.tanh(_dense(part.project, h))).squeeze(-1)


def vistanet_logits(
    network: Any, words: Tensor, counts: Tensor, photos: Tensor, packed: bool
) -> Tensor:
    """Unless `packed`, the backward GRU reads the padding too, as padded code commonly lets it."""
    reader = network.reader
    attention = network.heads.attention
    rate = network.config.dropout
    has_words = counts > 0

    # Words to sentences
    there = has_words if packed else torch.ones_like(has_words)
    lengths = counts[there]
    chosen = there.to(words.device)
    h = _gru(reader.word_gru, F.embedding(words[chosen], reader.words.weight), lengths, packed)
    real = (torch.arange(words.shape[2]) < lengths[:, None]).to(words.device)
    s = h.new_zeros(*counts.shape, h.shape[2])
    s[chosen] = _pooled(_score(reader.pool.score, h)[:, None], real[:, None], h)[:, 0]
    h = _gru(reader.sentence_gru, F.dropout(s, rate, network.training), has_words.sum(1), packed)

    # Sentences to the review
    p = torch.tanh(_dense(attention.photo, photos))[:, :, None]
    q = torch.tanh(_dense(attention.sentence, h))[:, None]
    v = _dense(attention.context, p * q + q).squeeze(3)
    d = _pooled(v, has_words.to(words.device)[:, None], h)
    gamma = torch.softmax(_score(attention.photo_score, d), 1)
    d = (gamma[:, None] @ d)[:, 0]
    return _dense(network.heads.output, F.dropout(d, rate, network.training))


def vistanet_step(
    network: Any, optimizer: Any, batch: tuple[Tensor, Tensor, Tensor], labels: Tensor, packed: bool
) -> None:
    optimizer.zero_grad()
    F.cross_entropy(vistanet_logits(network, *batch, packed), labels).backward()
    nn.utils.clip_grad_norm_(network.parameters(), network.config.clip)
    optimizer.step()


def dman_loss(task: DmanTask, step: Step) -> Tensor:
    """A forward pass for the anchors, one for their positives, and one for each of K negatives."""
    config = task.config
    network = task.network
    count = len(step.anchors)
    rng = np.random.default_rng(step.seed)
    drawn = Triplets.draw(step.anchors, step.partners, task.data.links, config.negatives, rng)
    others = np.zeros((count, 1 + config.negatives), np.int64)  # the positive, then the negatives
    used = np.zeros((count, config.negatives), bool)
    for anchor, positive, negative in drawn.rows:
        slot = used[anchor].sum()
        others[anchor, 0] = positive
        others[anchor, 1 + slot] = negative
        used[anchor, slot] = True

    def forward(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        regions = torch.tensor(task.regions.array[task.photos[rows]]).to(task.device).float()
        return network.embedder(network.see(regions, None))

    y, logits = forward(step.anchors)
    positive, *negatives = (
        F.cosine_similarity(y, forward(drawn.photos[column])[0]) for column in others.T
    )
    hinges = F.relu(config.margin - positive[:, None] + torch.stack(negatives, 1))
    link_loss = hinges[torch.tensor(used).to(task.device)].mean()

    tags = torch.tensor(task.data.tag_flags(step.anchors)).to(task.device)
    tagged = tags.any(1)
    weight = tags.new_tensor(config.positive_weight)
    errors = F.binary_cross_entropy_with_logits(
        logits[tagged, 0], tags[tagged], pos_weight=weight, reduction="sum"
    )
    return link_loss + config.tag_weight * errors / tagged.sum().clamp(min=1)


def dman_step(task: DmanTask, optimizer: Any, step: Step) -> None:
    optimizer.zero_grad()
    dman_loss(task, step).backward()
    optimizer.step()
