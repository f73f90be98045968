"""Real servers, behind a proxy that fails for a while."""

import errno
import json
import os
import pickle
import time
from contextlib import ExitStack
from pathlib import Path

import pyarrow.fs
import pytest

import vistaray
from tests.faults import proxy_to, s3_error
from tests.support import LIGHT, read_rows, wait_for
from vistaray import InputError
from vistaray.jobs import cli
from vistaray.pipelines import storage
from vistaray.pipelines.features.manifest import survey
from vistaray.pipelines.inputs import hosts, photos, web
from vistaray.pipelines.inputs.failures import Failures
from vistaray.pipelines.inputs.photos import UnreadableError
from vistaray.pipelines.inputs.tables import Reading
from vistaray.pipelines.storage import OutageError, outages, s3

pytestmark = pytest.mark.slow

FOR_EVER = 10**6


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(outages, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(outages, "LONGEST_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(web, "hosts", hosts.Hosts())
    monkeypatch.setenv("VISTARAY_OUTAGE_SECONDS", "30")


@pytest.fixture
def proxy(bucket, monkeypatch):
    with proxy_to(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def photo(bucket, proxy):
    storage.write_bytes(path := f"{bucket}/photo", b"a photo")
    return path


@pytest.fixture
def no_credentials(photo, monkeypatch, tmp_path):
    monkeypatch.setattr(s3, "LOOK_UP_EVERY_SECONDS", 0)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def photos_on_s3(social, bucket, proxy):
    rows = [{"photo": f"{bucket}/photos/{number}.jpg"} for number in range(70)]
    for row, original in zip(rows, read_rows(social), strict=False):
        storage.write_bytes(row["photo"], Path(original["photo"]).read_bytes())
    return rows


def go_away_at_download(proxy, number, seconds):
    downloads = []

    def fault(request):
        if request.command == "GET" and request.path.endswith(".jpg"):
            downloads.append(request.path)
        if len(downloads) >= number:
            proxy.fail_for(seconds)
            return "cut short"
        return None

    proxy.fault = fault


def test_no_photo_is_lost_while_s3_is_away_in_an_extraction(photos_on_s3, bucket, proxy, capsys):
    go_away_at_download(proxy, 30, seconds=3)
    counts = vistaray.extract(photos_on_s3, storage=f"{bucket}/store", **LIGHT).photos
    assert counts == {"encoded": 70, "cached": 0, "unreadable": 0}
    assert capsys.readouterr().err.count("Waiting for S3") == 1


def test_an_outage_that_lasts_fails_the_job_which_then_resumes(
    photos_on_s3, table, proxy, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("VISTARAY_OUTAGE_SECONDS", "1")
    go_away_at_download(proxy, 66, FOR_EVER)  # what it would lose is less than is tolerated
    words = ["extract", str(table(photos_on_s3)), "--storage", str(tmp_path / "store")]
    assert cli.run([*words, "--backbone", LIGHT["backbone"], "--image-size", "96"]) == 1
    assert "Gave up on S3" in capfd.readouterr().err
    proxy.mend()
    counts = vistaray.extract(photos_on_s3, storage=tmp_path / "store", **LIGHT).photos
    assert counts["encoded"] + counts["cached"] == 70 and not counts["unreadable"]


@pytest.mark.parametrize(
    "fault",
    ["drop", "lose the answer", s3_error(503, "SlowDown"), s3_error(400, "ExpiredToken")],
    ids=["drop", "lost answer", "throttling", "expired"],
)
def test_every_operation_is_tried_again(bucket, proxy, fault):
    def read_copy():
        with storage.local(bucket) as copy:
            return Path(copy, "a").read_bytes()

    steps = [
        (lambda: storage.check_writable(bucket), None),
        (lambda: storage.write_bytes(f"{bucket}/a", b"one"), None),
        (lambda: storage.create(f"{bucket}/b", b"two"), None),
        (lambda: storage.replace_if(f"{bucket}/b", b"two".__eq__, b"three"), True),
        (lambda: storage.read_bytes(f"{bucket}/b"), b"three"),
        (lambda: storage.stat(f"{bucket}/a").size, 3),
        (read_copy, b"one"),
        (lambda: len(storage.listing(bucket)), 2),
        (lambda: storage.remove(bucket), None),
        (lambda: storage.listing(bucket), []),
    ]
    for step, expected in steps:
        proxy.fail_next(fault, fault, fault)
        assert step() == expected and not proxy.waiting


def test_a_download_cut_short_is_made_again(photo, proxy):
    for limit, expected in ((None, b"a photo"), (100, b"a photo"), (5, b"a pho")):
        proxy.fail_next("cut short", "cut short")
        assert storage.read_bytes(photo, limit) == expected and not proxy.waiting


def test_retry_after_is_obeyed(photo, proxy):
    with proxy_to() as site:
        for server, address in ((proxy, photo), (site, f"{site.url}/photo")):
            server.fail_next(s3_error(503, "SlowDown", Retry_After=1))
            assert photos.fetch(address, True).endswith(b"photo")
            refused, served = (when for when, *_ in server.asked[-2:])
            assert served - refused >= 1
    assert (
        50
        < outages.retry_after(time.strftime("%a, %d %b %Y %T GMT", time.gmtime(time.time() + 60)))
        <= 60
    )


@pytest.mark.parametrize("call", [photos.version, photos.fetch])
def test_only_the_photos_own_faults_make_it_unreadable(photo, proxy, call):
    with pytest.raises(UnreadableError) as caught:
        call(f"{photo}-gone", False)
    assert caught.value.missing
    proxy.fail_for(FOR_EVER, s3_error(403, "AccessDenied"))
    with pytest.raises(UnreadableError, match="AccessDenied") as caught:
        call(photo, False)
    assert not caught.value.missing
    proxy.fail_for(FOR_EVER, s3_error(403, "InvalidAccessKeyId"))
    with pytest.raises(InputError, match="does not accept the AWS credentials"):
        call(photo, False)
    for scheme in ("gs", "az", "ftp"):
        with pytest.raises(UnreadableError, match=f"{scheme}:// is unsupported"):
            call(f"{scheme}://bucket/photo", False)
        with pytest.raises(InputError, match=f"{scheme}:// is unsupported"):
            vistaray.store("size", storage=f"{scheme}://bucket/store")


def test_a_public_bucket_needs_no_credentials(photo, proxy, no_credentials):
    def public_but_not_listed(request):
        assert "Authorization" not in request.headers
        return (
            (200, {}, b"a photo")
            if request.path.endswith("/photo")
            else s3_error(403, "AccessDenied")
        )

    proxy.fault = public_but_not_listed
    assert photos.fetch(photo, False) == b"a photo"
    with pytest.raises(UnreadableError, match="not public"):
        photos.fetch(f"{photo}-private", False)


def test_a_missed_credential_look_up_is_made_again(photo, proxy, no_credentials, monkeypatch):
    refused = []

    def private(request):
        if "Authorization" in request.headers:
            return None
        refused.append(request.path)
        return s3_error(403, "AccessDenied")

    proxy.fault = private
    with storage.impatient(0.5), pytest.raises(OutageError, match="no AWS credentials"):
        photos.fetch(photo, False)

    keys = {"AccessKeyId": "test-key", "SecretAccessKey": "test-secret-that-must-not-leak"}
    keys |= {"Code": "Success", "Token": "", "Expiration": "2100-01-01T00:00:00Z"}

    def metadata(request):
        if len(refused) < 5:
            return "drop"
        return 200, {}, json.dumps(keys).encode() if request.path.endswith("role") else b"role"

    with proxy_to() as instance:
        instance.fault = metadata
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", instance.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        refused.clear()
        assert photos.fetch(photo, False) == b"a photo" and len(refused) == 5
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def test_rays_filesystem_takes_any_name_and_rides_out_outages(bucket, proxy, tmp_path):
    filesystem, root = pickle.loads(pickle.dumps(storage.arrow_filesystem(f"{bucket}/été 100%41")))
    storage.write_bytes(f"{tmp_path}/out/run/state", b"kept")
    proxy.fail_next("drop", "drop")
    pyarrow.fs.copy_files(f"{tmp_path}/out", root, destination_filesystem=filesystem)
    assert storage.read_bytes(f"{bucket}/été 100%41/run/state") == b"kept"
    (folder,) = filesystem.get_file_info(pyarrow.fs.FileSelector(root))
    assert (folder.base_name, folder.type) == ("run", pyarrow.fs.FileType.Directory)
    proxy.fail_next("drop", "drop")
    pyarrow.fs.copy_files(root, f"{tmp_path}/back", source_filesystem=filesystem)
    assert (tmp_path / "back/run/state").read_bytes() == b"kept"
    filesystem.delete_dir(root)
    assert filesystem.get_file_info(root).type == pyarrow.fs.FileType.NotFound


def fetch_all(urls):
    return photos.each(lambda url: photos.fetch(url, True), urls)


def surveyed(urls):
    failures = Failures(len(urls), 0.1, None)
    survey(urls, Reading({}, allow_private_urls=True), failures)
    return failures


@pytest.mark.parametrize("fault", ["drop", "cut short", (429, {}, b""), (502, {}, b"")], ids=str)
def test_a_web_server_that_is_briefly_away_loses_no_photo(fault):
    paths = [f"/{number}" for number in range(40)]
    with proxy_to() as site:
        site.fail_for(0.5, fault)
        assert fetch_all([site.url + path for path in paths]) == [p.encode() for p in paths]


def test_dead_hosts_and_links_are_unreadable_and_a_lasting_outage_is_not(monkeypatch):
    monkeypatch.setenv("VISTARAY_OUTAGE_SECONDS", "0.5")
    with proxy_to() as site, proxy_to() as dead:
        dead.fail_for(FOR_EVER)
        site.fault = lambda request: (500, {}, b"") if request.path == "/broken" else None
        good = [f"{site.url}/{number}" for number in range(40)]
        bad = [f"{dead.url}/1", f"{dead.url}/2", f"{site.url}/broken"]
        failures = surveyed(good + bad)
        assert list(failures.reasons) == bad and not failures.missing

        site.fail_for(FOR_EVER)
        with pytest.raises(OutageError, match="Gave up"):
            fetch_all(good[:1])
        # By the next job it is a dead host, which is tolerated unless it has many of the photos.
        assert list(surveyed(good[:2]).reasons) == good[:2]
        with pytest.raises(OutageError, match="once their server answers"):
            surveyed(good)

        site.fail_for(FOR_EVER, (429, {}, b""))
        web.hosts = hosts.Hosts()
        with pytest.raises(OutageError, match="HTTP 429"):
            fetch_all(good[:1])


def test_a_hosts_only_photo_can_be_a_dead_link(monkeypatch):
    monkeypatch.setenv("VISTARAY_OUTAGE_SECONDS", "0.1")
    with proxy_to() as site:
        site.fault = lambda request: (500, {}, b"") if request.command == "GET" else None
        assert photos.version(f"{site.url}/1", True)
        with pytest.raises(UnreadableError, match="HTTP 500"):
            photos.fetch(f"{site.url}/1", True)


def test_the_driver_knows_better_than_a_worker_that_started_in_an_outage():
    with proxy_to() as site:
        failures = surveyed([f"{site.url}/1"])
        site.fail_for(FOR_EVER)
        with pytest.raises(OutageError, match="has stopped answering"):
            failures.add([(f"{site.url}/1", f"{hosts.NO_ANSWER}: refused")])


def test_the_driver_says_that_workers_are_waiting(photo, proxy, monkeypatch, capsys):
    monkeypatch.setattr(storage.files, "PROBE_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(outages, "QUIET_SECONDS", 0)
    with storage.announcing_outages(photo):
        proxy.fail_next(*["drop"] * 3)
        wait_for(lambda: not proxy.waiting, 30)
    assert capsys.readouterr().err.count("Waiting for S3") == 1


def test_a_mount_that_is_briefly_away_loses_no_photo(tmp_path, monkeypatch):
    (tmp_path / "photo").write_bytes(b"a photo")
    errors = [OSError(code, os.strerror(code)) for code in (errno.ESTALE, errno.EIO)]
    read_bytes = storage.read_bytes

    def failing(*arguments):
        if errors:
            raise errors.pop()
        return read_bytes(*arguments)

    monkeypatch.setattr(storage, "read_bytes", failing)
    assert photos.fetch(str(tmp_path / "photo"), False) == b"a photo" and not errors


def test_after_a_few_dead_hosts_the_rest_get_less_time(monkeypatch):
    monkeypatch.setattr(hosts, "SHORT_PATIENCE_SECONDS", 0)
    monkeypatch.setenv("VISTARAY_OUTAGE_SECONDS", "0.3")
    tries = []
    with ExitStack() as stack:
        for _ in range(hosts.FULL_WAITS + 1):
            dead = stack.enter_context(proxy_to())
            dead.fail_for(FOR_EVER)
            with pytest.raises(UnreadableError, match=hosts.NO_ANSWER):
                photos.fetch(f"{dead.url}/photo", True)
            tries.append(len(dead.asked))
    assert min(tries[:-1]) > tries[-1] == 1
