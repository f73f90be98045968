"""A frozen transformer layer in few calls, for timm's `Block` and transformers' `BertLayer`.

One product gives queries, keys and values. Layer scales are folded into the weights, and with
AVX-512, GELU and the residual sums into the products. For one short input, calls are a third of a
layer's time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vistaray.models.kernels.linear import FrozenProduct


class FrozenLayer:
    def __init__(
        self,
        products: Sequence[Any],
        norms: Sequence[Any],
        heads: int,
        pre: bool,
        dtype: torch.dtype,
    ) -> None:
        """`products` are four pairs of weight and bias. `pre` norms come before each half."""
        self.qkv, self.merge, self.up, self.down = (
            FrozenProduct(weight.to(dtype), bias.to(dtype)) for weight, bias in products
        )
        self.first, self.second = (
            partial(
                torch.layer_norm,
                normalized_shape=norm.normalized_shape,
                weight=norm.weight.to(dtype),
                bias=norm.bias.to(dtype),
                eps=norm.eps,
            )
            for norm in norms
        )
        self.heads, self.pre = heads, pre

    def __call__(self, x: Tensor, mask: Tensor | None = None, *unused: Any, **more: Any) -> Tensor:
        x, (count, length, width) = x.contiguous(), x.shape
        qkv = self.qkv(self.first(x) if self.pre else x)
        q, k, v = qkv.view(count, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        read = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
        x = self.merge.plus(read.reshape(count, length, width), x)
        x = x if self.pre else self.first(x)
        x = self.down.plus(self.up.gelu(self.second(x) if self.pre else x), x)
        return x if self.pre else self.second(x)


def _named(module: object, *names: str) -> bool:
    """By name, so that neither library is imported for the other's sake."""
    return type(module).__name__ in names


def _of_timm(block: Any, dtype: torch.dtype) -> FrozenLayer | None:
    attn, mlp = block.attn, block.mlp
    if not (_named(attn, "Attention") and _named(mlp, "Mlp") and _named(mlp.act, "GELU")):
        return None
    layers, norms = (attn.qkv, attn.proj, mlp.fc1, mlp.fc2), (block.norm1, block.norm2)
    if not (
        all(_named(part, "Identity") for part in (attn.q_norm, attn.k_norm, attn.norm, mlp.norm))
        and all(
            _named(part, "LayerNorm", "Linear") and part.bias is not None
            for part in (*layers, *norms)
        )
        and getattr(mlp.act, "approximate", "none") == "none"
        and attn.gate is None
    ):
        return None
    scales = [getattr(part, "gamma", torch.ones(1)) for part in (None, block.ls1, None, block.ls2)]
    products = [(p.weight * s[:, None], p.bias * s) for p, s in zip(layers, scales, strict=True)]
    return FrozenLayer(products, norms, attn.num_heads, True, dtype)


def _of_bert(layer: Any, dtype: torch.dtype) -> FrozenLayer | None:
    attn, merge = layer.attention.self, layer.attention.output
    if layer.is_decoder or attn.config.hidden_act != "gelu":
        return None
    three = attn.query, attn.key, attn.value
    qkv = torch.cat([part.weight for part in three]), torch.cat([part.bias for part in three])
    rest = [(p.dense.weight, p.dense.bias) for p in (merge, layer.intermediate, layer.output)]
    norms = merge.LayerNorm, layer.output.LayerNorm
    return FrozenLayer([qkv, *rest], norms, attn.num_attention_heads, False, dtype)


def fuse_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Each layer stays the same object, as transformers finds its hidden states by that."""
    builders = {
        "timm.models.vision_transformer.Block": _of_timm,
        "transformers.models.bert.modeling_bert.BertLayer": _of_bert,
    }
    for layer in list(model.modules()):
        build = builders.get(f"{type(layer).__module__}.{type(layer).__name__}")
        if build and (fused := build(layer, dtype)):
            layer._modules.clear()
            layer.forward = fused
