"""Finding a card, and keeping features on it."""

import gc
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.pretend_cuda import CUDA, in_own_process, pretend_card
from vistaray.models import devices
from vistaray.models.devices import CPU, Features
from vistaray.models.errors import VistarayError

KB = 1024


@contextmanager
def fresh_card(**kind):
    """As a new worker would find it."""
    with pretend_card(**kind) as card:
        devices.card_problem.cache_clear()
        devices.free_card()
        try:
            yield card
        finally:
            devices.card_problem.cache_clear()
            devices.use_card_share(1.0)


def numbers(kilobytes, seed=0):
    return np.random.default_rng(seed).random((kilobytes, KB // 2)).astype(np.float16)


def staged(path):
    """A new mapping of the file, as each trial makes."""
    return np.asarray(np.memmap(path, np.float16, "r")).reshape(-1, KB // 2)


def all_rows(features):
    return features[np.arange(len(features.array))].cpu().numpy()


@pytest.mark.skipif(torch.cuda.is_available(), reason="This machine has a card.")
def test_without_a_card_the_cpu_is_taken_silently_but_a_gpu_worker_fails(caplog):
    assert devices.best_device() == CPU and not caplog.records
    assert devices.device_name(CPU) == "cpu"
    with pytest.raises(VistarayError, match=r"cannot use: .*(driver|CUDA|card).*--gpus-per-worker"):
        devices.required_card()


@in_own_process
def test_a_card_is_taken_once_it_has_run_a_kernel():
    with fresh_card() as card:
        assert devices.best_device() == devices.required_card() == CUDA
        assert devices.card_problem() is None and card.kernels
        assert devices.device_name(CUDA) == "Pretend card"


@in_own_process
def test_a_card_without_kernels_is_passed_over_aloud_or_refused():
    with fresh_card(capability=(6, 1)), patch("logging.Logger.warning") as said:
        assert torch.cuda.is_available()
        assert devices.best_device() == devices.best_device() == CPU
        said.assert_called_once()
        assert "compute capability, 6.1" in said.call_args.args[0]
        with pytest.raises(VistarayError, match=r"compute capability, 6\.1"):
            devices.required_card()


@in_own_process
def test_all_arrays_together_keep_within_the_share_of_the_whole_card():
    with fresh_card(memory=400 * KB) as card:
        devices.use_card_share(0.5)  # and half of that is 100 kB
        tables = [Features(numbers(size, size), CUDA, room=0.5) for size in (60, 50, 40, 1)]
        assert [table.resident is not None for table in tables] == [True, False, True, False]
        assert card.used == 100 * KB
        for table in tables:
            np.testing.assert_array_equal(all_rows(table), table.array)
        del tables, table
        gc.collect()
        assert card.used == 0


@in_own_process
def test_features_stay_on_the_host_if_another_program_fills_the_card():
    with fresh_card(memory=400 * KB):
        other = torch.empty(350 * KB, dtype=torch.uint8, device=CUDA)
        assert Features(numbers(40), CUDA, room=0.5).resident is None
        del other
        assert Features(numbers(40), CUDA, room=0.5).resident is not None


@in_own_process
def test_a_staged_array_is_uploaded_once_and_goes_when_the_card_is_freed(tmp_path):
    numbers(300).tofile(tmp_path / "too large")
    numbers(60).tofile(tmp_path / "fits")
    with fresh_card(memory=400 * KB) as card:
        for _ in range(3):
            trial = [Features(staged(tmp_path / name), CUDA, 0.5) for name in ("too large", "fits")]
            assert trial[1].resident is not None
            del trial
        assert card.uploaded == card.peak == card.used == 60 * KB
        devices.free_card()
        assert card.used == 0


@in_own_process
def test_arrays_of_finished_trials_make_room_and_do_not_pile_up(tmp_path):
    with fresh_card(memory=400 * KB) as card:
        for seed in range(6):
            numbers(80, seed).tofile(tmp_path / str(seed))
            assert Features(staged(tmp_path / str(seed)), CUDA, 0.5).resident is not None
        assert card.peak <= 200 * KB


@in_own_process
def test_other_contents_are_never_taken_for_the_kept_array(tmp_path):
    path = tmp_path / "features"
    numbers(8).tofile(path)
    with fresh_card():
        Features(staged(path), CUDA, 0.5)
        for array in (staged(path)[:4], staged(path)[4:], staged(path)[::-1]):
            np.testing.assert_array_equal(all_rows(Features(array, CUDA, 0.5)), array)
        numbers(8, seed=1).tofile(tmp_path / "new")
        (tmp_path / "new").replace(path)
        np.testing.assert_array_equal(all_rows(Features(staged(path), CUDA, 0.5)), numbers(8, 1))
