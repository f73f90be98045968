"""A job undoes its own changes to the caller's process, and leaves those of other threads."""

import gc
import io
import logging
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vistaray.pipelines.runtime import process
from vistaray.pipelines.runtime.process import as_guest, environment, quiet_libraries

SWITCH = "TOKENIZERS_PARALLELISM"


@pytest.fixture(autouse=True)
def a_callers_process(monkeypatch):
    monkeypatch.setattr(process, "_owned", threading.Event())
    before = dict(os.environ)
    os.environ.pop("VISTARAY_DEBUG", None)
    os.environ.pop(SWITCH)
    os.environ.update(CHANGED="old", DELETED="old")
    yield
    os.environ.clear()
    os.environ.update(before)


def in_another_thread(work, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *args).result()


def change_variables():
    os.environ["ADDED"] = "new"
    os.environ["CHANGED"] = "new"
    del os.environ["DELETED"]


def state():
    return {
        "environment": dict(os.environ),
        "filters": list(warnings.filters),
        "levels": [logging.getLogger(name).level for name in process.NOISY_LOGGERS],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "functions": [os.putenv, os.unsetenv, warnings.simplefilter, logging.Logger.setLevel],
        "thresholds": gc.get_threshold(),
        "stdout": sys.stdout,
    }


def test_a_job_undoes_what_its_libraries_changed_even_if_it_fails():
    before = state()
    with pytest.raises(KeyboardInterrupt), as_guest():
        assert os.environ[SWITCH] == "false"
        change_variables()
        os.environ["CHANGED"] = "newer"
        warnings.filterwarnings("error", "a library's own")
        logging.getLogger("ray").setLevel(logging.DEBUG)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        raise KeyboardInterrupt
    assert state() == before


@pytest.mark.parametrize("block", [as_guest, lambda: environment({SWITCH: "false"})])
def test_variables_that_another_thread_changes_stay_changed(block):
    expected = dict(os.environ, ADDED="new", CHANGED="new", **{SWITCH: "true"})
    del expected["DELETED"]
    with block():
        in_another_thread(change_variables)
        in_another_thread(os.environ.update, {SWITCH: "true"})
    assert dict(os.environ) == expected


def test_a_switch_stays_if_another_thread_wants_the_same_value():
    with as_guest():
        in_another_thread(os.environ.update, {SWITCH: "false"})
    assert os.environ[SWITCH] == "false"


def test_other_settings_that_another_thread_changes_stay_changed(request, monkeypatch):
    mlflow_logger = logging.getLogger("mlflow")
    handler = logging.NullHandler()
    stream = io.StringIO()
    thresholds = gc.get_threshold()
    level = mlflow_logger.level
    request.addfinalizer(lambda: gc.set_threshold(*thresholds))
    request.addfinalizer(lambda: mlflow_logger.setLevel(level))
    request.addfinalizer(lambda: logging.root.removeHandler(handler))
    monkeypatch.setattr(sys, "stdout", sys.stdout)

    def configure():
        logging.root.addHandler(handler)
        mlflow_logger.setLevel(logging.DEBUG)
        warnings.filterwarnings("error", "the caller's own")
        gc.set_threshold(1234)
        sys.stdout = stream
        return torch.rand(3)

    with as_guest():
        drawn = in_another_thread(configure)
        quiet_libraries()
    assert handler in logging.root.handlers
    assert mlflow_logger.level == logging.DEBUG
    assert gc.get_threshold()[0] == 1234
    assert sys.stdout is stream
    assert not torch.equal(torch.rand(3), drawn)
    with pytest.raises(UserWarning):
        warnings.warn("the caller's own", stacklevel=1)


def test_only_the_jobs_thread_is_silenced(capsys, recwarn):
    def speak(who):
        print(who)
        warnings.warn(who, stacklevel=1)

    with as_guest():
        speak("job")
        in_another_thread(speak, "caller")
    assert capsys.readouterr() == ("caller\n", "job\n")
    assert [str(warning.message) for warning in recwarn] == ["caller"]


def test_jobs_may_overlap_and_end_in_any_order():
    before = state()
    second = as_guest()
    with ThreadPoolExecutor(1) as other:
        with as_guest():
            other.submit(second.__enter__).result()
        assert os.environ[SWITCH] == "false"
        os.environ["ADDED"] = "by a thread whose job is over"
        other.submit(second.__exit__, None, None, None).result()
    assert os.environ.pop("ADDED") == "by a thread whose job is over"
    assert state() == before
