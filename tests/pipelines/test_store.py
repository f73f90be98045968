import errno
import os
import shutil
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vistaray
from tests.support import LIGHT, read_rows, running, wait_for
from vistaray import InputError
from vistaray.pipelines import storage
from vistaray.pipelines.features.staging import Selection
from vistaray.pipelines.features.store import Column, as_keys
from vistaray.pipelines.registry.tracking import Tracker
from vistaray.pipelines.storage import claims
from vistaray.pipelines.storage.running import in_use, keeping_jobs_out
from vistaray.pipelines.storage.scratch import staging_folder


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    return (
        str(tmp_path / "store") if request.param == "local" else request.getfixturevalue("bucket")
    )


def keys_for(numbers):
    return as_keys(storage.digest(str(n)) for n in numbers)


def test_writers_at_once_and_half_written_shards_leave_a_column_right(folder, tmp_path):
    column, values = (
        Column(f"{folder}/column"),
        np.random.default_rng(0).normal(size=(60, 2, 3)).astype(np.float16),
    )
    storage.write_bytes(f"{column.folder}/killed-before-its-keys.arrow", b"ARROW1")
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda at: column.add(keys_for(range(at, at + 20)), values[at : at + 20]),
                range(0, 41, 10),
            )
        )
    wanted = np.random.default_rng(1).permutation(60)[:45]
    assert len(column.keys()) == 60
    assert (
        Selection(column, keys_for(wanted), (2, 3)).staged(str(tmp_path / "node")) == values[wanted]
    ).all()


def test_a_failed_write_keeps_the_old_file_and_names_it(folder):
    storage.write_bytes(path := f"{folder}/file", b"old")
    with pytest.raises(OSError, match="/file") as caught, storage.publishing(path) as draft:
        os.symlink("/dev/full", draft)
        Path(draft).write_bytes(b"new")
    assert caught.value.errno == errno.ENOSPC
    assert [storage.read_bytes(entry.path) for entry in storage.listing(folder)] == [b"old"]


def test_a_missing_bucket_is_found_before_any_work(bucket, social):
    with pytest.raises(InputError, match="Cannot write to s3://"):
        vistaray.extract(social, storage="s3://not-there/store", **LIGHT)


@pytest.fixture
def copies(social, tmp_path):
    return [Path(shutil.copy(row["photo"], tmp_path)) for row in read_rows(social)[:12]]


def extract(paths, store, **options):
    counts = vistaray.extract(
        [{"photo": str(path)} for path in paths], storage=store, **LIGHT | options
    ).photos
    return counts["encoded"], counts["cached"], counts["unreadable"]


def test_only_new_content_is_encoded(copies, folder, tmp_path):
    assert extract(copies[:10], folder) == (10, 0, 0)
    assert extract(copies[:10], folder) == (0, 10, 0)
    moved = copies[0].rename(tmp_path / "moved.jpg")
    before = copies[1].stat()
    Image.new("RGB", (9, 9), "red").save(copies[1], "png")  # a PNG under a .jpg name, backdated
    os.utime(copies[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert extract([moved, *copies[1:]], folder) == (3, 9, 0)
    assert extract(copies[1:], folder, image_size=64) == (11, 0, 0)


def test_bad_photos_are_listed_and_tried_again_and_many_stop_the_job(copies, tmp_path):
    store, good = tmp_path / "store", copies[0].read_bytes()
    copies[0].write_bytes(good[:1000])
    copies[1].unlink()
    assert extract(copies, store) == (10, 0, 2)
    listed = next(store.glob("unreadable/*.csv")).read_text()
    assert f"{copies[1]},not found" in listed and f"{copies[0]},damaged" in listed.replace('"', "")
    copies[0].write_bytes(good)
    assert extract(copies, store) == (1, 10, 1)
    with pytest.raises(InputError, match=r"12 of 12 photos could not be read.*wrong/.*not found"):
        extract([tmp_path / "wrong" / path.name for path in copies], store)


def test_prune_frees_what_is_unused_and_nothing_of_the_users(copies, folder):
    extract(copies, folder)
    kept = [
        f"{folder}/{name}"
        for name in ("artifacts/model", "runs/mine/notes.txt", "features/mine.csv")
    ]
    for path in kept:
        storage.write_bytes(path, b"12345")
    size = vistaray.store("size", storage=folder).bytes
    assert size > 12 * 9 * 576 * 2 and vistaray.store("prune", storage=folder).bytes == size
    killed = uuid.uuid4().hex[:16]
    storage.write_bytes(f"{folder}/runs/{killed}/run.json", b"{}")
    storage.write_bytes(f"{staging_folder(killed)}/features", b"")
    assert vistaray.store("prune", older_than=0, storage=folder).bytes == 15
    assert not os.path.exists(staging_folder(killed))
    assert all(map(storage.is_file, kept)) and extract(copies, folder) == (12, 0, 0)


def test_jobs_that_share_an_mlflow_database_lose_no_run(folder):
    storage.check_writable(folder)
    with ThreadPoolExecutor(3) as pool:
        runs = [*pool.map(lambda number: Tracker(folder).start(str(number), {}, {}), range(3))]
    with Tracker(folder).client(write=False) as client:
        assert [client.get_run(run.id).info.run_name for run in runs] == ["0", "1", "2"]


def test_a_claim_holds_while_its_owner_lives_and_lapses_after(folder, monkeypatch):
    monkeypatch.setattr(claims, "RENEW_EVERY_SECONDS", 0.05)
    path = f"{folder}/name.claim"
    with claims.claimed(path, "here"):
        left_behind = storage.read_bytes(path)
        with pytest.raises(claims.TakenError), claims.claimed(path, "there"):
            pass
    assert not storage.is_file(path)
    for owner, lapse in (("here", 10**6), ("there", 0.3)):
        monkeypatch.setattr(claims, "LAPSES_SECONDS", lapse)
        storage.write_bytes(path, left_behind)
        with claims.claimed(path, owner):
            assert storage.read_bytes(path).startswith(owner.encode())


def test_a_claim_that_was_taken_over_is_neither_renewed_nor_released(folder, monkeypatch):
    monkeypatch.setattr(claims, "RENEW_EVERY_SECONDS", 0.05)
    path = f"{folder}/name.claim"
    with claims.claimed(path, "here") as claim:
        claim.check()
        assert storage.replace_if(path, lambda content: True, b"there\ntoken\nstamp")
        with pytest.raises(claims.LostClaimError):
            wait_for(claim.check, 30)
    assert storage.read_bytes(path) == b"there\ntoken\nstamp"


def test_of_those_who_find_a_lapsed_claim_one_takes_it(folder):
    storage.write_bytes(path := f"{folder}/name.claim", b"lapsed")

    def take_over(number):
        return storage.replace_if(path, b"lapsed".__eq__, str(number).encode())

    with ThreadPoolExecutor(8) as pool:
        winners = [number for number, won in enumerate(pool.map(take_over, range(8))) if won]
    assert winners == [int(storage.read_bytes(path))]


def test_prune_spares_a_running_job_and_a_model_that_is_not_registered(copies, folder):
    extract(copies, folder)
    running_job, safe, killed = (f"{folder}/runs/{digit * 16}" for digit in "abc")
    for run in (running_job, safe, killed):
        storage.write_bytes(f"{run}/train/checkpoint.safetensors", b"state")
    storage.write_bytes(f"{safe}/model/MLmodel", b"model")

    def prune():
        return vistaray.store("prune", older_than=0, storage=folder)

    with in_use(folder):
        with claims.claimed(f"{running_job}.claim", "another machine"):
            assert list(prune().freed) == [f"runs/{'c' * 16}"]
        assert list(prune().freed) == [f"runs/{'a' * 16}"]
        assert extract(copies, folder) == (0, 12, 0)
    pruned = prune()
    assert pruned.parts == {f"runs/{'b' * 16}": 10} and "not registered yet" in str(pruned)


def test_a_suspended_job_is_running_and_a_killed_one_is_not(tmp_path):
    storage.write_bytes(f"{tmp_path}/features/v1/manifest/used", b"")
    script = "import sys, time; from vistaray.pipelines.storage.running import in_use\n"
    script += "with in_use(sys.argv[1]): print('in', flush=True); time.sleep(600)"
    with running([sys.executable, "-c", script, tmp_path]) as job:
        wait_for(job.log)
        job.send_signal(signal.SIGSTOP)
        os.utime(next(tmp_path.glob("running/*")), (0, 0))
        assert not vistaray.store("prune", older_than=0, storage=tmp_path).freed
    assert not vistaray.store("prune", older_than=0, storage=tmp_path).parts


def test_a_job_waits_for_pruning_to_end(tmp_path, capsys):
    def job():
        with in_use(str(tmp_path)):
            return True

    with ThreadPoolExecutor(1) as pool:
        with keeping_jobs_out(str(tmp_path)):
            started = pool.submit(job)
            wait_for(lambda: "store prune" in capsys.readouterr().err, 30)
            assert not started.done()
        assert started.result()


def test_a_full_disk_can_be_pruned(tmp_path, monkeypatch):
    def no_room(path, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    storage.write_bytes(f"{tmp_path}/features/v1/manifest/used", b"12345")
    monkeypatch.setattr(storage, "create", no_room)
    freed = vistaray.store("prune", older_than=0, storage=tmp_path).freed
    assert freed == {"features/v1/manifest": 5}
