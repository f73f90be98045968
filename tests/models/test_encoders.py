from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from transformers import AutoModel, AutoTokenizer

from vistaray.models.config import DINOV2_SMALL, MINILM, MOBILENET
from vistaray.models.devices import CPU
from vistaray.models.encoders import compiling
from vistaray.models.encoders.photo import PhotoEncoder, download_backbone
from vistaray.models.encoders.specs import REGIONS, WHOLE
from vistaray.models.encoders.text import TextEncoder, download_text_encoder


@pytest.mark.parametrize(
    ("name", "size", "whole", "regions"),
    [
        ("vgg16", 224, 4096, (49, 512)),
        ("vit_tiny_patch16_224", 64, 384, (16, 192)),
        ("resnet18", 64, 512, (4, 512)),
        ("mobilenetv3_small_100", 64, 1024, (4, 576)),
    ],
)
def test_photo_features_match_the_plain_timm_model(name, size, whole, regions):
    frozen = download_backbone(name, size, pretrained=False)
    pixels = np.random.default_rng(0).integers(256, size=(2, size, size, 3), dtype=np.uint8)
    found = PhotoEncoder(frozen, [WHOLE, REGIONS], CPU)([*pixels])
    assert found[WHOLE].shape == (2, whole) and found[REGIONS].shape == (2, *regions)

    plain = timm.create_model(
        name, num_classes=0, **({"img_size": size} if "vit" in name else {})
    ).eval()
    plain.load_state_dict({key: torch.tensor(array) for key, array in frozen.weights.items()})
    x = (pixels / 255 - frozen.spec.mean) / frozen.spec.std
    with torch.no_grad():
        expected = plain(torch.tensor(x).float().permute(0, 3, 1, 2)).numpy()
    np.testing.assert_allclose(
        found[WHOLE][:, : expected.shape[1]], expected, atol=2e-3 * abs(expected).max()
    )


def test_dinov2s_regions_are_timms_patches_row_by_row():
    frozen = download_backbone(DINOV2_SMALL, None)
    size = frozen.spec.size
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(2, 4, 4, 3), dtype=np.uint8)  # so that regions differ
    pixels = blocks.repeat(size // 4, 1).repeat(size // 4, 2)
    found = PhotoEncoder(frozen, [WHOLE, REGIONS], CPU)([*pixels])

    plain = timm.create_model(DINOV2_SMALL, pretrained=True, img_size=size).eval()
    x = (pixels / 255 - plain.pretrained_cfg["mean"]) / plain.pretrained_cfg["std"]
    x = torch.tensor(x).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        (grid,) = plain.forward_intermediates(x, 1, norm=True, intermediates_only=True)
        class_token = plain(x)
    assert grid.shape == (2, 384, 12, 12)
    regions = grid.permute(0, 2, 3, 1).reshape(2, 144, 384)
    np.testing.assert_allclose(found[REGIONS], regions, rtol=2e-3, atol=2e-3)
    whole = torch.cat([class_token, regions.mean(1)], 1)
    np.testing.assert_allclose(found[WHOLE], whole, rtol=2e-3, atol=2e-3)


def test_the_key_follows_the_weights_and_the_preprocessing():
    def key(seed, size):
        torch.manual_seed(seed)
        return download_backbone("test_resnet", size, pretrained=False).spec.key

    assert key(0, 64) == key(0, 64) and len({key(0, 64), key(1, 64), key(0, 96)}) == 3


def test_half_precision_leaves_a_light_backbone_and_its_stored_features_alone(monkeypatch):
    monkeypatch.setattr("vistaray.models.encoders.frozen.half_type", lambda _: torch.bfloat16)
    full, half = (download_backbone(MOBILENET, 64, half) for half in (False, True))
    assert half.spec.key == full.spec.key
    asked = replace(half, spec=replace(half.spec, half=True))  # as a GPU always asks
    assert PhotoEncoder(asked, [WHOLE], CPU).dtype == torch.float32


def test_sentence_features_match_transformers_one_sentence_at_a_time():
    sentences = ["Good.", "", "The soup was cold and the waiter never came back to ask.", "很好吃"]
    found = TextEncoder(download_text_encoder(MINILM, 32), CPU)(sentences)["sentences"]
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MINILM),
        AutoModel.from_pretrained(MINILM, use_kernels=False),
    )
    for sentence, ours in zip(sentences, found, strict=True):
        with torch.no_grad():
            layers = model(
                **tokenizer(sentence, return_tensors="pt"), output_hidden_states=True
            ).hidden_states
        np.testing.assert_allclose(ours, torch.cat([layers[6], layers[4]], 2)[0].mean(0), atol=5e-3)


@pytest.mark.parametrize(
    ("compiled", "kept"),
    [("quicker", True), ("slower", False), ("wrong", False), ("failing", False)],
)
def test_a_compiled_backbone_is_kept_only_if_it_is_right_and_quicker(compiled, kept, monkeypatch):
    def eager(x):
        return x + 1

    def candidate(x):
        assert compiled != "failing"
        return x + (2 if compiled == "wrong" else 1)

    times = iter([2, 3 if compiled == "slower" else 1])
    monkeypatch.setattr(torch, "compile", lambda *_, **__: candidate)
    monkeypatch.setattr(compiling, "seconds", lambda _: next(times))
    forward = compiling.CompiledIfItPays(eager, full=4, after=0)
    assert forward(torch.ones(3)).sum() == 6 and forward.chosen is None
    assert forward(torch.ones(4)).sum() == 8 and (forward.chosen is candidate) == kept
