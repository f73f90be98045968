"""Attention over padded sentences that does not wait for the card.

Given a padding mask, transformers reads it back to see whether anything is masked, which makes
the host wait. Our callers know that already, and pass a mask only if something is.
"""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "sdpa_with_known_padding"


def _mask(attention_mask: Tensor | None = None, **options: Any) -> Tensor | None:
    if attention_mask is not None:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return sdpa_mask(attention_mask=attention_mask, **options)


AttentionInterface.register(NAME, sdpa_attention_forward)
AttentionMaskInterface.register(NAME, _mask)


def skip_mask_checks(model: PreTrainedModel) -> None:
    """Models with attention code of their own are left as they are."""
    if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        model.set_attn_implementation(NAME)
