"""The one way in for a frozen encoder: swap its layers for the stand-ins that suit them."""

import torch
from torch import nn

from vistaray.models.kernels.batch_norm import fold_norms
from vistaray.models.kernels.checks import switched_on
from vistaray.models.kernels.linear import FrozenDenseConv, FrozenLinear, FrozenProduct
from vistaray.models.kernels.transformer import fuse_layers
from vistaray.models.kernels.winograd import WinogradConv


def ready_for_inference(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Change a frozen module in place. On a CPU its weights end in `dtype`. On a GPU they stay in
    float32, for the caller's autocast."""
    if switched_on():
        fold_norms(module)
    if device.type != "cpu":
        return
    if not FrozenProduct.usable(dtype):  # every stand-in below multiplies with it
        module.to(dtype)
        return
    fuse_layers(module, dtype)  # first, so that it combines weights before they are rounded
    module.to(dtype)
    swap_layers(module)


def swap_layers(module: nn.Module) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, FrozenLinear(child))
        elif isinstance(child, nn.Conv2d) and WinogradConv.suits(child):
            setattr(module, name, WinogradConv(child))
        elif isinstance(child, nn.Conv2d) and FrozenDenseConv.suits(child):
            setattr(module, name, FrozenDenseConv(child))
        else:
            swap_layers(child)
