"""TorchCodec decodes on the CPU here, through the same calls."""

import numpy as np
import pytest
from PIL import Image

import vistaray
from tests.support import LIGHT
from vistaray.models.encoders.photo import download_backbone
from vistaray.pipelines.features import gpu_decoding
from vistaray.pipelines.features.store import Column


@pytest.fixture
def jpegs(tmp_path):
    rng, paths = np.random.default_rng(0), [tmp_path / f"{n}.jpg" for n in range(6)]
    for number, path in enumerate(paths):
        picture = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
        picture.resize((90 + 161 * number, 70 + 130 * number)).save(path, quality=95)
    return paths


def test_the_trial_weighs_the_cores_that_would_decode(jpegs):
    backbone, paths = download_backbone("test_resnet", 96, pretrained=False), [*map(str, jpegs)]
    assert gpu_decoding.trial(paths, backbone, 1e-9, False)
    assert not gpu_decoding.trial(paths, backbone, 1e9, False)


@pytest.mark.parametrize("damaged", [False, True])
def test_batched_decoding_stores_what_pillow_would(jpegs, damaged, tmp_path, monkeypatch):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open(jpegs[0]).save(jpegs[0], exif=turned)
    jpegs[1].write_bytes(jpegs[1].read_bytes()[:2000])
    if damaged:  # whole from outside, but its scan names a channel that it lacks
        data = bytearray(jpegs[2].read_bytes())
        data[data.index(b"\xff\xda") + 5] = 99
        jpegs[2].write_bytes(data)
    plain = [gpu_decoding.is_plain_jpeg(path.read_bytes()) for path in jpegs]
    assert plain == [False, False, True, True, True, True]

    features = []
    for batched in (False, True):
        monkeypatch.setattr(gpu_decoding, "gpus_win", lambda *_, wins=batched: wins)
        store, table = tmp_path / str(batched), [{"photo": str(path)} for path in jpegs]
        assert vistaray.extract(table, storage=store, **LIGHT).photos["unreadable"] == 1 + damaged
        column = Column(str(next(store.glob("features/*/*-whole"))))
        features.append(np.zeros((5 - damaged, 1024), np.float32))
        assert column.read_into(features[-1], column.keys()).all()
    assert np.array_equal(*features) == damaged  # one damaged file sends its batch to Pillow
    one, other = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in features)
    assert (one * other).sum(1).min() > 0.99
