"""A frozen transformer layer in few calls, for timm's `Block` and transformers' `BertLayer`.

A layer has two halves, attention and a small feed-forward network. Each adds its result to its
input, and has a layer norm: before the half in timm, after the sum in BERT.

For one short input, calls are a third of a layer's time, so they are merged. One product gives
queries, keys and values. Layer scales are folded into the weights and, with AVX-512, GELU and the
residual sums into the products.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.checks import Samples, usable
from vistaray.models.kernels.linear import FrozenProduct


class Dense(NamedTuple):
    weight: Tensor
    bias: Tensor


class LayerParts(NamedTuple):
    """A layer's weights, under the same names whichever library built it."""

    query_key_value: Dense
    merge_heads: Dense
    widen: Dense
    narrow: Dense
    attention_norm: nn.LayerNorm
    feed_forward_norm: nn.LayerNorm
    heads: int
    norms_come_first: bool


def _frozen_product(dense: Dense, dtype: torch.dtype) -> FrozenProduct:
    return FrozenProduct(dense.weight.to(dtype), dense.bias.to(dtype))


def _frozen_norm(norm: nn.LayerNorm, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return partial(
        torch.layer_norm,
        normalized_shape=norm.normalized_shape,
        weight=norm.weight.to(dtype),
        bias=norm.bias.to(dtype),
        eps=norm.eps,
    )


class FrozenLayer:
    def __init__(self, parts: LayerParts, dtype: torch.dtype) -> None:
        self.query_key_value = _frozen_product(parts.query_key_value, dtype)
        self.merge_heads = _frozen_product(parts.merge_heads, dtype)
        self.widen = _frozen_product(parts.widen, dtype)
        self.narrow = _frozen_product(parts.narrow, dtype)
        self.attention_norm = _frozen_norm(parts.attention_norm, dtype)
        self.feed_forward_norm = _frozen_norm(parts.feed_forward_norm, dtype)
        self.heads = parts.heads
        self.norms_come_first = parts.norms_come_first

    def __call__(self, x: Tensor, mask: Tensor | None = None, *unused: Any, **more: Any) -> Tensor:
        """`x` is [batch, tokens, width]. BERT also passes what only a decoder would read."""
        x = x.contiguous()
        if self.norms_come_first:
            x = self._attention(self.attention_norm(x), mask, residual=x)
            return self._feed_forward(self.feed_forward_norm(x), residual=x)
        x = self.attention_norm(self._attention(x, mask, residual=x))
        return self.feed_forward_norm(self._feed_forward(x, residual=x))

    def _attention(self, x: Tensor, mask: Tensor | None, residual: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        together = self.query_key_value(x).view(batch, tokens, 3, self.heads, -1)
        query, key, value = together.permute(2, 0, 3, 1, 4).unbind()  # [batch, heads, tokens, -1]
        by_head = F.scaled_dot_product_attention(query, key, value, mask)
        joined = by_head.transpose(1, 2).reshape(batch, tokens, width)
        return self.merge_heads.plus(joined, residual)

    def _feed_forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.narrow.plus(self.widen.gelu(x), residual)


def _is_a(module: object, name: str) -> bool:
    """By name, so that neither library is imported for the other's sake."""
    return type(module).__name__ == name


def _dense(layer: nn.Linear) -> Dense:
    return Dense(layer.weight, layer.bias)


def _scaled(layer: nn.Linear, layer_scale: nn.Module) -> Dense:
    """A layer scale multiplies each output by a learned number. Most blocks have none."""
    scale = getattr(layer_scale, "gamma", None)
    if scale is None:
        return _dense(layer)
    return Dense(layer.weight * scale[:, None], layer.bias * scale)


def _is_standard(block: Any) -> bool:
    """Whether timm's block has none of the options that `FrozenLayer` lacks."""
    attention = block.attn
    mlp = block.mlp
    if not (_is_a(attention, "Attention") and _is_a(mlp, "Mlp") and _is_a(mlp.act, "GELU")):
        return False
    extra_norms = (attention.q_norm, attention.k_norm, attention.norm, mlp.norm)
    layers = (attention.qkv, attention.proj, mlp.fc1, mlp.fc2)
    norms = (block.norm1, block.norm2)
    return (
        all(_is_a(norm, "Identity") for norm in extra_norms)
        and all(_is_a(layer, "Linear") and layer.bias is not None for layer in layers)
        and all(_is_a(norm, "LayerNorm") and norm.bias is not None for norm in norms)
        and getattr(mlp.act, "approximate", "none") == "none"
        and attention.gate is None
    )


def _timm_parts(block: Any) -> LayerParts | None:
    if not _is_standard(block):
        return None
    return LayerParts(
        query_key_value=_dense(block.attn.qkv),
        merge_heads=_scaled(block.attn.proj, block.ls1),
        widen=_dense(block.mlp.fc1),
        narrow=_scaled(block.mlp.fc2, block.ls2),
        attention_norm=block.norm1,
        feed_forward_norm=block.norm2,
        heads=block.attn.num_heads,
        norms_come_first=True,
    )


def _bert_parts(layer: Any) -> LayerParts | None:
    attention = layer.attention.self
    if layer.is_decoder or attention.config.hidden_act != "gelu":
        return None
    projections = (attention.query, attention.key, attention.value)
    return LayerParts(
        query_key_value=Dense(
            torch.cat([projection.weight for projection in projections]),
            torch.cat([projection.bias for projection in projections]),
        ),
        merge_heads=_dense(layer.attention.output.dense),
        widen=_dense(layer.intermediate.dense),
        narrow=_dense(layer.output.dense),
        attention_norm=layer.attention.output.LayerNorm,
        feed_forward_norm=layer.output.LayerNorm,
        heads=attention.num_attention_heads,
        norms_come_first=False,
    )


READERS = {
    "timm.models.vision_transformer.Block": _timm_parts,
    "transformers.models.bert.modeling_bert.BertLayer": _bert_parts,
}


def _trial(layer: nn.Module, parts: LayerParts) -> list[tuple[Tensor, Tensor]]:
    """The readers know the insides of another library's layer, which it is free to change."""
    width = parts.query_key_value.weight.shape[1]
    x = Samples()(1, 4, width)
    return [(FrozenLayer(parts, torch.float32)(x), layer(x))]


def fuse_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Each layer stays the same object, as transformers finds its hidden states by that."""
    for layer in list(model.modules()):
        kind = type(layer)
        read = READERS.get(f"{kind.__module__}.{kind.__name__}")
        parts = read(layer) if read else None
        if parts and usable(f"the fused {kind.__name__}", partial(_trial, layer, parts)):
            layer._modules.clear()
            layer.forward = FrozenLayer(parts, dtype)
