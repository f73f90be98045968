"""Attention over padded sentences that does not wait for the card.

Given a padding mask, transformers reads it back to see whether anything is masked, which makes
the host wait. `mean_states` knows that already, and passes a mask only if something is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

FUSED = "sdpa_with_known_padding"
OWN_CODE = "eager_with_known_padding"  # for models, such as MPNet, that ask only for the mask


def _unchecked(
    make_mask: Callable[..., Tensor | None], attention_mask: Tensor | None = None, **options: Any
) -> Tensor | None:
    if attention_mask is not None:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return make_mask(attention_mask=attention_mask, **options)


AttentionInterface.register(FUSED, sdpa_attention_forward)
AttentionMaskInterface.register(FUSED, partial(_unchecked, sdpa_mask))
AttentionMaskInterface.register(OWN_CODE, partial(_unchecked, eager_mask))


def skip_mask_checks(model: PreTrainedModel) -> None:
    implementation = model.config._attn_implementation
    has_own_code = not model._can_set_attn_implementation()
    if implementation == "sdpa" and not has_own_code:
        model.set_attn_implementation(FUSED)
    elif implementation == "eager" and has_own_code:
        model.config._attn_implementation = OWN_CODE
