"""Sentence features from any Hugging Face encoder."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vistaray.models.devices import send
from vistaray.models.encoders.checked import CheckedEncoder
from vistaray.models.encoders.frozen import Frozen, WeightsUnset, feature_key, weights_of
from vistaray.models.encoders.specs import SENTENCES, TextSpec
from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged

TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}
PADDING_ALLOWED = {"cpu": 48, "cuda": 4096}  # about what one more call costs, in tokens
# Training holds the activations of at most this many tokens, however long its reviews are. For an
# encoder of BERT-base's size that is about 3 GB in bfloat16.
TOKENS_WITH_ACTIVATIONS = 8192
SPECIAL_TOKENS = 2  # one before a sentence and one after


def download_text_encoder(name: str, max_tokens: int, half: bool = False) -> Frozen[TextSpec]:
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(name).backend_tokenizer
        model = AutoModel.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"The text encoder {name!r} cannot be loaded: {reason}") from None
    finally:
        if bars:
            logging.enable_progress_bar()
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_tokens + SPECIAL_TOKENS)
    if getattr(model, "pooler", None) is not None:
        model.pooler = None  # unused, and random where the checkpoint has none
    settings = json.loads(model.config.to_json_string(use_diff=False))
    settings.pop("_name_or_path", None)
    weights = weights_of(model)
    key = feature_key(weights, {"tokenizer": tokenizer.to_str(), "half": half})
    width = 2 * model.config.hidden_size
    return Frozen(TextSpec(name, key, width, settings, tokenizer.to_str(), half), weights)


def build_transformer(settings: dict[str, Any]) -> Any:
    """With weights left unset, for the caller to load."""
    from transformers import AutoConfig, AutoModel

    from vistaray.models.encoders.padding import skip_mask_checks

    with WeightsUnset():
        model = AutoModel.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    skip_mask_checks(model)
    return model


def _groups(lengths: np.ndarray, most_tokens: int, most_padding: int) -> list[np.ndarray]:
    """Sentences of about one length, longest first, so that little of a batch is padding."""
    left = np.argsort(-lengths, kind="stable")
    groups = []
    while len(left):
        longest = lengths[left[0]]
        candidates = left[: max(1, most_tokens // longest)]
        padding = np.cumsum(longest - lengths[candidates])
        count = np.searchsorted(padding, most_padding, side="right")
        groups.append(left[:count])
        left = left[count:]
    return groups


def _pooled(transformer: Any, ids: Tensor, mask: Tensor | None, weights: Tensor) -> Tensor:
    layers = transformer(ids, mask, output_hidden_states=True).hidden_states
    last = layers[-1]
    two_thirds_up = layers[(len(layers) - 1) * 2 // 3]
    return torch.cat([(weights * last).sum(1), (weights * two_thirds_up).sum(1)], 1)


def _padded(group: Ragged, pad: int, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor]:
    """Token ids, a mask if any of them are padding, and each token's weight in the mean."""
    lengths = group.lengths[:, None]
    real = np.arange(lengths.max()) < lengths
    ids = np.full(real.shape, pad)
    ids[real] = group.values
    mask = None if real.all() else send(real, device)
    weights = (real / lengths).astype(np.float32)[:, :, None]
    return send(ids, device), mask, send(weights, device)


def mean_states(transformer: Any, tokens: Ragged, device: torch.device) -> Tensor:
    """[sentences, 2 x width]: the mean token of the last layer, and of the one two thirds up,
    which is less bent towards the task that the encoder was trained for.

    In training only the last groups of sentences keep their activations. The backward pass frees
    those first, and then computes each earlier group again, with the same dropout.
    """
    lengths = tokens.lengths
    training = torch.is_grad_enabled()
    most_tokens = TOKENS_PER_BATCH[device.type]
    if training:
        most_tokens = min(most_tokens, TOKENS_WITH_ACTIVATIONS)
    groups = _groups(lengths, most_tokens, PADDING_ALLOWED[device.type])
    sizes = [len(group) * lengths[group[0]] for group in groups]

    pooled = []
    for number, group in enumerate(groups):
        inputs = _padded(tokens.take(group), transformer.config.pad_token_id or 0, device)
        if training and sum(sizes[number:]) > TOKENS_WITH_ACTIVATIONS:
            pooled.append(checkpoint(_pooled, transformer, *inputs, use_reentrant=False))
        else:
            pooled.append(_pooled(transformer, *inputs))
    original_order = np.argsort(np.concatenate(groups))
    return torch.cat(pooled)[send(original_order, device)]


class Tokens:
    """An encoder's own tokeniser."""

    def __init__(self, spec: TextSpec) -> None:
        from tokenizers import Tokenizer

        self.tokenizer = Tokenizer.from_str(spec.tokenizer)

    def __call__(self, sentences: Sequence[str]) -> Ragged:
        return Ragged.of(item.ids or [0] for item in self.tokenizer.encode_batch_fast(sentences))

    def cut(self, sentences: Sequence[str]) -> np.ndarray:
        """Which sentences are longer than the encoder reads."""
        encoded = self.tokenizer.encode_batch_fast(sentences)
        return np.array([bool(item.overflowing) for item in encoded])


class TextEncoder(CheckedEncoder[str]):
    spec: TextSpec
    kind_of_input = "sentence"
    to_save_memory = "Lower the setting max_words, or choose a smaller text encoder."

    def __init__(
        self, frozen: Frozen[TextSpec], device: torch.device, allow_half: bool = True
    ) -> None:
        self.frozen = frozen
        self.spec = frozen.spec
        self.device = device
        self.tokens = Tokens(frozen.spec)
        self.transformer = build_transformer(frozen.spec.transformer)
        with self._loading():
            self.dtype = frozen.load_into(self.transformer, device, allow_half)

    def __call__(self, sentences: Sequence[str]) -> dict[str, np.ndarray]:
        return self._encode(sentences)

    def _forward(self, inputs: Sequence[str]) -> dict[str, Tensor]:
        return {SENTENCES: mean_states(self.transformer, self.tokens(inputs), self.device)}

    def _float32_copy(self) -> "TextEncoder":
        return TextEncoder(self.frozen, self.device, allow_half=False)
