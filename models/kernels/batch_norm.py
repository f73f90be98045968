"""Frozen batch norms, folded into the convolutions before them in timm's MobileNet blocks."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

# In these, a norm is the only reader of the convolution that is listed just before it.
BLOCKS = ("ConvBnAct", "DepthwiseSeparableConv", "InvertedResidual")


def fold_norms(model: nn.Module) -> None:
    for block in list(model.modules()):
        kind = type(block)
        if kind.__module__ != "timm.models._efficientnet_blocks" or kind.__name__ not in BLOCKS:
            continue
        for (conv_name, conv), (norm_name, norm) in pairwise(list(block.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(block, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(block, norm_name, norm.act)  # timm keeps the activation inside the norm
