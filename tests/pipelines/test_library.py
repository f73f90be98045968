"""An index follows its library. The model and the first index are those that 0.1.0 stored."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import vistaray
from tests.released.archive import model_of
from vistaray import InputError, VistarayError
from vistaray.pipelines.search import building, nearest
from vistaray.pipelines.search.addresses import unsigned
from vistaray.pipelines.search.index import Index

pytestmark = pytest.mark.usefixtures("released")


def make_photos(folder, count, first=0):
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [
        Path(folder, f"shot-{number:03}.npy").absolute() for number in range(first, first + count)
    ]
    for number, path in enumerate(paths, first):
        np.save(path, np.random.default_rng(number).normal(size=(4, 6)).astype(np.float16))
    return paths


@pytest.fixture
def paths(released):
    return make_photos("library", 30)


def index(paths, ids=False, model="dman-default", output="mine", **options):
    rows = [{"photo": str(path)} | ({"id": path.stem} if ids else {}) for path in paths]
    return vistaray.index(model_of(model), rows or None, output=output, **options)


def held(folder="mine"):
    hits = vistaray.search(folder, tag="sky", top=1000).results
    assert len({hit["id"] for hit in hits}) == len(hits)
    return {hit["id"]: hit["photo"] for hit in hits}


def files(folder="mine"):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def is_stored(data, folder="mine"):
    return any(data in content for content in files(folder).values())


def test_without_ids_a_path_is_the_id_and_a_second_table_adds(paths):
    index([*paths[:10], paths[0]])
    assert index(paths[10:]).rows == 30
    assert held() == {str(path): str(path) for path in paths}
    before = files()
    assert index(paths[::-1]).photos == {"encoded": 0, "cached": 30, "unreadable": 0}
    assert files() == before
    assert index(paths, ids=True).photos["encoded"] == 0
    assert index(paths).rows == 30 and set(held()) == {path.stem for path in paths}


@pytest.mark.parametrize("ids", [False, True])
def test_moved_photos_get_their_new_paths(paths, ids):
    index(paths, ids)
    Path("library").rename("elsewhere")
    moved = sorted(Path("elsewhere").absolute().iterdir())
    done = index(moved, ids)
    assert (done.rows, done.moved, done.photos["encoded"]) == (30, 30, 0)
    assert held() == {path.stem if ids else str(path): str(path) for path in moved}
    assert not is_stored(b"/library/")
    copy = Path(shutil.copy(moved[0], "copy.npy")).absolute()
    assert index([copy], ids).rows == 31


@pytest.mark.parametrize("way", ["deleted", "album deleted", "remove", "sync", "edited"])
def test_a_photo_that_leaves_is_erased_from_every_file(paths, way, monkeypatch):
    monkeypatch.setattr(nearest, "EXACT_UP_TO", 0)
    monkeypatch.setattr(building, "SEGMENT_ROWS", 1)
    paths += make_photos("library", 40, first=30)
    (secret,) = make_photos("album" if way == "album deleted" else "library", 1, first=777)
    table = [*paths[:40], secret, *paths[40:]]
    index(table)
    embedding = Index("mine").vectors[np.array([40])].astype(np.float16).tobytes()
    assert is_stored(embedding) and is_stored(b"shot-777")
    others = vistaray.search("mine", tag="sky", top=100).results

    if way == "remove":
        index([], remove=f"library/{secret.name}")
    elif way == "sync":
        index(paths, sync=True)
    elif way == "edited":
        np.save(secret, np.ones((4, 6)))
        assert index(table).photos["encoded"] == 1
    else:
        shutil.rmtree("album") if way == "album deleted" else secret.unlink()
        assert index(table).removed == 1
        index(table)

    left = 70 + (way == "edited")
    assert not is_stored(embedding) and is_stored(b"shot-777") == (way == "edited")
    assert Index("mine")._faiss.ntotal == left and len(list(Path("mine").glob("*.faiss"))) == 1
    now = vistaray.search("mine", tag="sky", top=100).results
    assert len(now) == left and all(hit in now for hit in others if hit["id"] != str(secret))
    assert vistaray.search("mine", photo=paths[60], top=1).results[0]["id"] == str(paths[60])


def test_remove_wins_over_the_table_and_names_an_unknown_id(paths):
    index(paths[:2], ids=True)
    with pytest.raises(InputError, match="no id 'shot-1'"):
        index([], remove=["shot-000", "shot-1"])
    assert index(paths[:3], ids=True, remove="shot-000").rows == 2
    assert index([], remove=["shot-001", "shot-002"]).rows == 0
    assert held() == {} and vistaray.search("mine", photo=paths[0]).results == []
    assert index(paths[:1]).rows == 1


@pytest.mark.parametrize("options", [{}, {"sync": True}, {"sync": True, "max_unreadable": 1}])
@pytest.mark.parametrize(("here", "mounted"), [(0, 30), (0, 2), (10, 20), (15, 5)])
@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_a_missing_mount_takes_nothing_out(here, mounted, mount_point_stays, options):
    paths = make_photos("disk", here) + make_photos("mount", mounted, first=here)
    index(paths)
    before = files()
    shutil.rmtree("mount")
    if mount_point_stays:
        Path("mount").mkdir()
    try:
        assert index(paths, **options).photos["unreadable"] == mounted
    except InputError as error:
        assert "--max-unreadable" in str(error)
    assert files() == before


def test_many_deleted_photos_leave_but_the_loss_of_most_stops_the_job(paths):
    index(paths)
    for path in paths[:12]:
        path.unlink()
    assert index(paths).removed == 12
    assert index(paths).photos == {"encoded": 0, "cached": 18, "unreadable": 12}
    assert set(held()) == set(map(str, paths[12:]))
    for path in paths[12:25]:
        path.unlink()
    with pytest.raises(InputError, match="25 of 30 photos"):
        index(paths)
    assert len(held()) == 18


def test_an_id_goes_to_another_photo_only_with_sync_or_once_its_own_is_gone(paths):
    def give(path, **options):
        rows = [{"id": "one", "photo": str(path)}]
        return vistaray.index(model_of("dman-default"), rows, output="mine", **options)

    give(paths[0])
    with pytest.raises(InputError, match="already has id 'one'"):
        give(paths[1])
    give(paths[1], sync=True)
    paths[1].unlink()
    give(paths[2])
    assert held() == {"one": str(paths[2])}
    with pytest.raises(InputError, match="embeds no photos"):
        index(paths, model="vistanet-paper")


def test_a_table_with_wrong_paths_takes_nothing_out(paths):
    index(paths[:2], ids=True)
    wrong = [path.parent.parent / path.name for path in paths[:2]]
    assert index(wrong, ids=True).rows == 2
    with pytest.raises(InputError, match="left as it was"):
        index([Path("nowhere.npy").absolute()], sync=True)
    assert len(held()) == 2


def test_damaged_photos_do_not_stop_a_second_run(paths):
    for path in paths[:3]:
        path.write_bytes(b"broken")
    index(paths)
    assert index(paths).photos == {"encoded": 0, "cached": 27, "unreadable": 3}
    make_photos("library", 3)
    assert index(paths).rows == 30


def test_the_released_index_knows_its_photos_again():
    before = vistaray.search("index", tag="sky", top=100).results
    done = vistaray.index("index/model", "dman.jsonl", output="index")
    assert (done.rows, done.moved, done.photos["encoded"]) == (40, 40, 0)
    after = vistaray.search("index", tag="sky", top=100).results
    assert [hit | {"photo": ""} for hit in after] == [hit | {"photo": ""} for hit in before]
    assert all(Path(hit["photo"]).is_relative_to(Path.cwd()) for hit in after)


def test_an_index_of_row_numbers_is_neither_doubled_nor_thinned(paths):
    rows = [{"id": n, "photo": str(path)} for n, path in enumerate([*paths, paths[0]])]
    vistaray.index(model_of("dman-default"), rows, output="mine")
    manifest = json.loads(Path("mine/index.json").read_text())
    del manifest["row_numbers"]
    Path("mine/index.json").write_text(json.dumps(manifest | {"format": 1}))
    Path("mine/unreadable").mkdir()
    Path("mine/unreadable/0123456789ab.csv").write_text("photo,reason\n/gone.jpg,not found\n")

    assert index(paths[25:]).rows == 31
    assert index(paths[::-1]).photos == {"encoded": 0, "cached": 30, "unreadable": 0}
    assert held() == {str(path): str(path) for path in paths}
    assert not is_stored(b"gone.jpg")


@pytest.fixture
def site(paths):
    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            number = path.partition("n=")[2].partition("&")[0]  # also of "token="
            return str(paths[int(number)])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/photo"
        server.shutdown()


def test_no_signature_is_stored_and_a_new_one_is_the_same_photo(site):
    def signed(key):
        urls = [f"{site}?n={n}&X-Amz-Expires={len(key)}&X-Amz-Signature={key}" for n in range(3)]
        return index(urls, allow_private_urls=True)

    signed("SECRET")
    assert signed("ANOTHER-SECRET").photos == {"encoded": 0, "cached": 3, "unreadable": 0}
    assert set(held()) == {f"{site}?n={n}" for n in range(3)}
    assert not is_stored(b"SECRET")
    with pytest.raises(InputError, match="Give them ids"):
        index([f"{site}?token={n}" for n in (1, 2)], allow_private_urls=True)


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://me:secret@h/a.jpg", "https://h/a.jpg"),
        (
            "https://h/a?AWSAccessKeyId=k&Expires=1&Signature=s&versionId=2",
            "https://h/a?versionId=2",
        ),
        ("https://h/a?Policy=p&Signature=s&Key-Pair-Id=k", "https://h/a"),
        ("https://h/a?X-Goog-Credential=c&X-Goog-Signature=s", "https://h/a"),
        ("https://h/a?sp=r&st=1&se=2&spr=https&sv=3&sr=b&sig=s", "https://h/a"),
        ("https://h/a?alt=media&token=t", "https://h/a?alt=media"),
        *((url, url) for url in ("https://h/a?design=1&author=b&key=c&st=d", "/a?sig=1.jpg")),
    ],
)
def test_only_the_signature_is_dropped(url, kept):
    assert unsigned(url) == kept


@pytest.mark.parametrize("name", ["index.json", "model/network.safetensors", "segments/a", "x.txt"])
def test_a_folder_that_is_no_index_is_left_alone(paths, name):
    Path("mine", name).parent.mkdir(parents=True)
    Path("mine", name).write_text('{"pages": []}')
    before = files()
    with pytest.raises(InputError, match="is not an index"):
        index(paths)
    assert files() == before


def test_a_linked_model_is_not_written_over(paths):
    Path("mine").mkdir()
    Path("mine/model").symlink_to(model_of("dman-paper").absolute())
    with pytest.raises(InputError, match="is not an index"):
        index(paths)


def test_a_second_first_run_cannot_mix_in_its_model(paths, monkeypatch):
    copy_model = building._copy_model

    def with_a_rival(bundle, folder):
        copy_model(bundle, folder)
        with pytest.raises(VistarayError, match="Another job is writing"):
            index(paths, model="dman-paper")

    monkeypatch.setattr(building, "_copy_model", with_a_rival)
    index(paths)
    assert vistaray.search("mine", photo=paths[4]).results[0]["score"] > 0.999
    with pytest.raises(InputError, match="another model"):
        index(paths, model="dman-paper")


@pytest.mark.parametrize("harm", ["deleted", "emptied", "cut short"])
@pytest.mark.parametrize(
    "pattern",
    ["index.json", "segments/*.arrow", "*/*.embeddings.npy", "*/*.tags.npy", "*.faiss", "*/net*"],
)
def test_a_damaged_index_is_called_damaged(paths, pattern, harm, monkeypatch):
    monkeypatch.setattr(nearest, "EXACT_UP_TO", 0)
    index(paths)
    (path,) = Path("mine").glob(pattern)
    if harm == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: -20 if harm == "cut short" else 0])
    before = files()
    with pytest.raises(InputError, match="is damaged"):
        vistaray.search("mine", photo=paths[0])
    with pytest.raises(InputError, match="is damaged"):
        index(paths)
    assert files() == before


def test_embeddings_beside_another_model_are_damage(paths):
    index(paths)
    index(paths, model="dman-paper", output="other")
    shutil.copytree("other/model", "mine/model", dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"damaged.*not the model that made"):
        vistaray.search("mine", photo=paths[0])


def test_a_later_format_is_not_damage(paths):
    Path("index/index.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="later vistaray"):
        vistaray.search("index", tag="sky")
