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


def padded_batch(reviews: Reviews, rows: np.ndarray, mean: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Words [B, S, T], their counts [B, S] and photos [B, 4, M], padded to this batch's longest."""
    texts = [[reviews.terms[sentence] for sentence in reviews.sentences[row]] for row in rows]
    words = np.zeros(
        (len(rows), max(map(len, texts)), max(len(s) for text in texts for s in text)), np.int64
    )
    counts, photos = np.zeros(words.shape[:2], np.int64), mean.cpu().repeat(len(rows), 4, 1)
    for b, (row, text) in enumerate(zip(rows, texts, strict=True)):
        photos[b, : len(reviews.photos[row])] = torch.tensor(
            reviews.features["photos"][reviews.photos[row]]
        )
        for s, sentence in enumerate(text):
            words[b, s, : len(sentence)], counts[b, s] = sentence, len(sentence)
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
    reader, head, rate = network.reader, network.heads, network.config.dropout
    there = (counts > 0) if packed else torch.ones_like(counts, dtype=torch.bool)
    lengths, chosen = counts[there], there.to(words.device)
    h = _gru(reader.word_gru, F.embedding(words[chosen], reader.words.weight), lengths, packed)
    real = (torch.arange(words.shape[2]) < lengths[:, None]).to(words.device)
    s = h.new_zeros(*counts.shape, h.shape[2])
    s[chosen] = _pooled(_score(reader.pool.score, h)[:, None], real[:, None], h)[:, 0]
    h = _gru(reader.sentence_gru, F.dropout(s, rate, network.training), (counts > 0).sum(1), packed)
    part = head.attention
    p = torch.tanh(_dense(part.photo, photos))[:, :, None]
    q = torch.tanh(_dense(part.sentence, h))[:, None]
    d = _pooled(
        _dense(part.context, p * q + q).squeeze(3), (counts > 0).to(words.device)[:, None], h
    )
    d = (torch.softmax(_score(part.photo_score, d), 1)[:, None] @ d)[:, 0]
    return _dense(head.output, F.dropout(d, rate, network.training))


def vistanet_step(
    network: Any, optimizer: Any, batch: tuple[Tensor, Tensor, Tensor], labels: Tensor, packed: bool
) -> None:
    optimizer.zero_grad()
    F.cross_entropy(vistanet_logits(network, *batch, packed), labels).backward()
    nn.utils.clip_grad_norm_(network.parameters(), 5)
    optimizer.step()


def dman_loss(task: DmanTask, step: Step) -> Tensor:
    """A forward pass for the anchors, one for their positives, and one for each of K negatives."""
    config, network, count = task.config, task.network, len(step.anchors)
    drawn = Triplets.draw(
        step.anchors,
        step.partners,
        task.data.links,
        config.negatives,
        np.random.default_rng(step.seed),
    )
    others, used = (
        np.zeros((count, 1 + config.negatives), np.int64),
        np.zeros((count, config.negatives), bool),
    )
    for anchor, positive, negative in drawn.rows:
        slot = used[anchor].sum()
        others[anchor, 0], others[anchor, 1 + slot], used[anchor, slot] = positive, negative, True

    def forward(rows: np.ndarray) -> tuple[Tensor, Tensor]:
        regions = torch.tensor(task.regions.array[task.photos[rows]]).to(task.device).float()
        return network.embedder(network.see(regions, None))

    y, logits = forward(step.anchors)
    positive, *negatives = (
        F.cosine_similarity(y, forward(drawn.photos[column])[0]) for column in others.T
    )
    hinges = F.relu(config.margin - positive[:, None] + torch.stack(negatives, 1))
    tags = torch.tensor(task.data.tags.take(step.anchors).flags(y.shape[1])).to(task.device)
    weight = tags.new_tensor(config.positive_weight)
    errors = F.binary_cross_entropy_with_logits(
        logits[:, 0], tags, pos_weight=weight, reduction="sum"
    )
    return hinges[torch.tensor(used).to(task.device)].mean() + config.tag_weight * errors / count


def dman_step(task: DmanTask, optimizer: Any, step: Step) -> None:
    optimizer.zero_grad()
    dman_loss(task, step).backward()
    optimizer.step()
