"""Sentence features from any Hugging Face encoder."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vistaray.models.devices import gpu_precision, send
from vistaray.models.encoders.frozen import Frozen, feature_key, weights_of
from vistaray.models.encoders.specs import SENTENCES, TextSpec
from vistaray.models.errors import InputError
from vistaray.models.ragged import Ragged

TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}
PADDING_ALLOWED = {"cpu": 48, "cuda": 4096}  # about what one more call costs, in tokens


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
    tokenizer.enable_truncation(max_tokens + 2)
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
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = AutoModel.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    if getattr(model, "pooler", None) is not None:
        model.pooler = None
    return model


def _groups(lengths: np.ndarray, kind: str) -> list[np.ndarray]:
    """Sentences of about one length, longest first, so that little of a batch is padding."""
    order = np.argsort(-lengths, kind="stable")
    groups = []
    while len(order):
        longest = lengths[order[0]]
        padding = np.cumsum(longest - lengths[order[: max(1, TOKENS_PER_BATCH[kind] // longest)]])
        count = np.searchsorted(padding, PADDING_ALLOWED[kind], side="right")
        groups.append(order[:count])
        order = order[count:]
    return groups


def mean_states(transformer: Any, tokens: Ragged, device: torch.device) -> Tensor:
    """[sentences, 2 x width]: the mean token of the last layer, and of the one two thirds up,
    which is less bent towards the task that the encoder was trained for."""
    groups, pooled = _groups(tokens.lengths, device.type), []
    for group in groups:
        part = tokens.take(group)
        real = np.arange(part.lengths[0]) < part.lengths[:, None]
        ids = np.full(real.shape, transformer.config.pad_token_id or 0)
        ids[real] = part.values
        mask = None if real.all() else send(real, device)
        layers = transformer(send(ids, device), mask, output_hidden_states=True).hidden_states
        weights = send((real / part.lengths[:, None]).astype(np.float32), device)[:, :, None]
        chosen = layers[-1], layers[(len(layers) - 1) * 2 // 3]
        pooled.append(torch.cat([(weights * layer).sum(1) for layer in chosen], 1))
    return torch.cat(pooled)[send(np.argsort(np.concatenate(groups)), device)]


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


class TextEncoder:
    def __init__(self, frozen: Frozen[TextSpec], device: torch.device) -> None:
        self.spec = frozen.spec
        self.device = device
        self.tokens = Tokens(frozen.spec)
        self.transformer = build_transformer(frozen.spec.transformer)
        self.dtype = frozen.load_into(self.transformer, device)

    @torch.inference_mode()
    def __call__(self, sentences: Sequence[str]) -> dict[str, np.ndarray]:
        with gpu_precision(self.device, self.dtype):
            states = mean_states(self.transformer, self.tokens(sentences), self.device)
        return {SENTENCES: states.half().cpu().numpy()}
