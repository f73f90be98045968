"""Frozen and tuned encoders on the pretend card."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel

from tests.pretend_cuda import CUDA, in_own_process, pretend_card
from tests.tiny_encoders import save_tiny_bert
from vistaray.models.devices import CPU
from vistaray.models.encoders import text
from vistaray.models.encoders.photo import PhotoEncoder, download_backbone
from vistaray.models.encoders.specs import REGIONS, SENTENCES, WHOLE
from vistaray.models.errors import VistarayError
from vistaray.models.ragged import Ragged

pytestmark = pytest.mark.slow

SIZE = 64
SHORT_AND_LONG = ["good", "the soup was cold", "zzz", "we will be back next week"]
# The tiny encoders here would count as light, and so be left in float32.
as_if_heavy = patch("vistaray.models.encoders.frozen.is_light", lambda module: False)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("bert"))


@cache
def backbone():
    torch.manual_seed(0)
    return download_backbone("test_vit", SIZE, pretrained=False)


def photos(count):
    shape = (count, SIZE, SIZE, 3)
    return [*np.random.default_rng(0).integers(96, 160, size=shape, dtype=np.uint8)]


def with_weight(frozen, name, change):
    return replace(frozen, weights=frozen.weights | {name: change(frozen.weights[name].copy())})


def error(found, expected):
    """The worst row's, relative to its length."""
    found = found.reshape(len(found), -1).astype(float)
    expected = expected.reshape(len(found), -1).astype(float)
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def product_types(card):
    products = ("addmm", "convolution", "attention")
    return {kernel.dtype for kernel in card.kernels if kernel.name in products}


def encoder_and_inputs(kind, bert):
    if kind == "photo":
        return lambda device: PhotoEncoder(backbone(), [WHOLE, REGIONS], device), photos(32)
    frozen = text.download_text_encoder(bert, 32)
    return lambda device: text.TextEncoder(frozen, device), SHORT_AND_LONG * 32


@pytest.mark.parametrize("kind", ["photo", "text"])
@in_own_process
@as_if_heavy
def test_a_frozen_encoder_runs_in_float16_and_waits_once(kind, bert):
    build, inputs = encoder_and_inputs(kind, bert)
    expected = build(CPU)(inputs)
    with pretend_card() as card:
        encoder = build(CUDA)
        card.reset_counts()
        found = encoder(inputs)
        assert product_types(card) == {torch.float16}
        assert card.waits.total() == 1, card.waits
    for name in expected:
        assert found[name].dtype == np.float16 and error(found[name], expected[name]) < 5e-3


@in_own_process
@as_if_heavy
def test_only_a_photo_that_overflows_in_float16_is_encoded_again():
    # Each patch becomes its brightness times a number that takes white past 65,504, but not grey.
    frozen = with_weight(backbone(), "patch_embed.proj.weight", lambda weight: 1e3 * weight + 200)
    inputs = photos(3)
    inputs[1] = np.full_like(inputs[1], 255)
    expected = PhotoEncoder(frozen, [REGIONS], CPU)(inputs)[REGIONS]
    with pretend_card() as card:
        encoder = PhotoEncoder(frozen, [REGIONS], CUDA)
        others = encoder([inputs[0], inputs[2]])[REGIONS]
        assert product_types(card) == {torch.float16}
        found = encoder(inputs)[REGIONS]
        assert product_types(card) == {torch.float16, torch.float32}
    assert error(found[1:2], expected[1:2]) < 5e-3
    np.testing.assert_array_equal(found[[0, 2]], others)


@in_own_process
@as_if_heavy
def test_sentences_that_overflow_in_float16_are_encoded_again(bert):
    frozen = text.download_text_encoder(bert, 32)
    frozen = with_weight(frozen, "encoder.layer.0.intermediate.dense.bias", lambda bias: bias + 1e5)
    expected = text.TextEncoder(frozen, CPU)(SHORT_AND_LONG)[SENTENCES]
    with pretend_card() as card:
        found = text.TextEncoder(frozen, CUDA)(SHORT_AND_LONG)[SENTENCES]
        assert product_types(card) == {torch.float16, torch.float32}
    assert error(found, expected) < 5e-3


@pytest.mark.parametrize("device", [CPU, CUDA], ids=str)
@pytest.mark.parametrize("shift", [np.nan, 1e6], ids=["not a number", "too large for float16"])
@in_own_process
@as_if_heavy
def test_features_that_are_not_finite_are_never_returned(device, shift, bert):
    for_photos = with_weight(backbone(), "norm.bias", lambda bias: bias + shift)
    last_bias = "encoder.layer.1.output.LayerNorm.bias"
    for_text = with_weight(text.download_text_encoder(bert, 32), last_bias, lambda b: b + shift)
    with pretend_card():
        with pytest.raises(VistarayError, match=r"test_vit .* not finite.* 2 of 2 photos"):
            PhotoEncoder(for_photos, [WHOLE], device)(photos(2))
        with pytest.raises(VistarayError, match=r"not finite.* 4 of 4 sentences"):
            text.TextEncoder(for_text, device)(SHORT_AND_LONG)


@pytest.mark.parametrize(("kind", "setting"), [("photo", "image_size"), ("text", "max_words")])
@in_own_process
@as_if_heavy
def test_out_of_memory_takes_fewer_at_a_time_and_at_last_names_a_setting(kind, setting, bert):
    build, inputs = encoder_and_inputs(kind, bert)
    with pretend_card() as card:
        encoder = build(CUDA)
        card.reset_counts()
        expected = encoder(inputs)
        weights = card.used
        card.memory = weights + (card.peak - weights) // 3
        for name, found in encoder(inputs).items():
            assert error(found, expected[name]) < 2e-3

        card.memory = weights + 100
        with pytest.raises(VistarayError, match=f"out of GPU memory even on one.*{setting}"):
            encoder(inputs)
        with pytest.raises(VistarayError, match="out of GPU memory while loading"):
            build(CUDA)


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
@in_own_process
def test_padding_is_masked_as_transformers_masks_it_but_without_a_wait(family):
    """MPNet has attention code of its own, and ModernBERT attends within a window."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = AutoConfig.for_model(family, num_hidden_layers=3, local_attention=4, **sizes)
    plain = AutoModel.from_config(config).eval()
    ours = text.build_transformer(config.to_dict()).eval()
    ours.load_state_dict(plain.state_dict(), strict=False)  # ours has no pooler
    tokens = Ragged.of([range(5, 17), [5, 9, 3], [7] * 6])
    with torch.no_grad(), pretend_card() as card:
        ours.to(CUDA)
        card.reset_counts()
        found = text.mean_states(ours, tokens, CUDA)
        assert not card.waits, card.waits
        torch.testing.assert_close(found.cpu(), text.mean_states(plain, tokens, CPU))


def tuned_encoder(bert, device):
    frozen = text.download_text_encoder(bert, 32)
    transformer = text.build_transformer(frozen.spec.transformer)
    transformer.load_state_dict({name: torch.tensor(w) for name, w in frozen.weights.items()})
    return transformer.to(device).train()


def gradients(transformer, sentences, device):
    rng = np.random.default_rng(0)
    tokens = Ragged.of(rng.integers(5, 40, rng.integers(24, 33)) for _ in range(sentences))
    torch.manual_seed(0)
    transformer.zero_grad()
    text.mean_states(transformer, tokens, device).sin().sum().backward()
    return torch.cat([weight.grad.flatten() for weight in transformer.parameters()])


@in_own_process
def test_a_tuned_encoders_memory_does_not_grow_with_its_batch(bert):
    at_the_limit = text.TOKENS_WITH_ACTIVATIONS // 32
    peaks = []
    with pretend_card() as card:
        transformer = tuned_encoder(bert, CUDA)
        for sentences in (at_the_limit, 6 * at_the_limit):
            card.reset_counts()
            gradients(transformer, sentences, CUDA)
            assert not card.waits, card.waits
            peaks.append(card.peak)
    assert peaks[1] < 1.25 * peaks[0], peaks


def test_computing_activations_again_gives_the_same_gradients_with_dropout(bert, monkeypatch):
    transformer = tuned_encoder(bert, CPU)
    expected = gradients(transformer, 100, CPU)
    calls = []
    transformer.register_forward_pre_hook(lambda *_: calls.append(1))
    gradients(transformer, 100, CPU)
    groups = len(calls)

    monkeypatch.setattr(text, "TOKENS_WITH_ACTIVATIONS", text.TOKENS_PER_BATCH["cpu"])
    torch.testing.assert_close(gradients(transformer, 100, CPU), expected)
    assert len(calls) > 2 * groups
