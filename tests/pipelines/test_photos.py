import io
import re
import struct
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import urllib3
from PIL import Image, ImageCms, ImageOps

from vistaray.pipelines.inputs import photos, web
from vistaray.pipelines.inputs.photos import Decoder, UnreadableError

decode = Decoder(32, (5,))
ramp = np.linspace(0, 255, 64)
RGB = Image.fromarray(
    np.stack(np.broadcast_arrays(ramp[:48, None], ramp[None], 90), 2).astype(np.uint8)
)
GREY, PALETTE, DOT = RGB.convert("L"), RGB.quantize(64), Image.new("RGB", (1, 1), "teal")
CUT_OUT = RGB.convert("RGBA")
CUT_OUT.paste((9, 9, 9, 0), (0, 0, 32, 48))
ON_WHITE = RGB.copy()
ON_WHITE.paste("white", (0, 0, 32, 48))
BGR = Image.merge("RGB", RGB.split()[::-1])
# sRGB under another name, with its red and blue primaries exchanged
BGR_PROFILE = re.sub(
    b"[rb]XYZ",
    lambda tag: b"bXYZ" if tag[0] == b"rXYZ" else b"rXYZ",
    ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
).replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def distance(data, twin):
    return np.abs(decode(data).astype(int) - decode(saved(twin.convert("RGB"), "png"))).mean()


KINDS = {
    "cmyk": (saved(RGB.convert("CMYK"), "jpeg", quality=95), RGB),
    "grey": (saved(GREY, "jpeg", quality=95), GREY),
    "palette": (saved(PALETTE, "png"), PALETTE),
    "alpha": (saved(CUT_OUT, "png"), ON_WHITE),
    "16-bit": (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "png"), GREY),
    "animated": (
        saved(PALETTE, "gif", save_all=True, append_images=[ImageOps.flip(PALETTE)]),
        PALETTE,
    ),
    "webp": (saved(RGB, "webp", quality=95), RGB),
    "heic": (saved(RGB, "heif", quality=95), RGB),
    "avif": (saved(RGB, "avif", quality=95), RGB),
    "colour profile": (saved(BGR, "jpeg", quality=95, icc_profile=BGR_PROFILE), RGB),
    "colour profile and alpha": (saved(BGR.convert("RGBA"), "png", icc_profile=BGR_PROFILE), RGB),
    "broken colour profile": (saved(RGB, "png", icc_profile=b"nonsense"), RGB),
    "one pixel": (saved(DOT, "png"), DOT),
    "large": (saved(RGB.resize((1600, 1200)), "jpeg", quality=95), RGB),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_decodes_as_its_rgb_twin(kind):
    assert distance(*KINDS[kind]) < 2


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "heif", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_comes_out_upright(kind, orientation):
    turns = Image.Transpose
    undo = [
        None,
        turns.FLIP_LEFT_RIGHT,
        turns.ROTATE_180,
        turns.FLIP_TOP_BOTTOM,
        turns.TRANSPOSE,
        turns.ROTATE_90,
        turns.TRANSVERSE,
        turns.ROTATE_270,
    ][orientation - 1]
    exif = Image.Exif()
    exif[0x0112] = orientation
    quality = {} if kind == "tiff" else {"quality": 95}
    assert (
        distance(
            saved(
                RGB if undo is None else RGB.transpose(undo), kind, exif=exif.tobytes(), **quality
            ),
            RGB,
        )
        < 2
    )


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"<!doctype html><title>404</title>", "web page"),
        (saved(RGB.resize((640, 480)), "jpeg")[:3000], "truncated"),
        (npy(np.ones(4)), "shape"),
        (npy(np.full(5, np.nan)), "not finite"),
        (npy(np.array([{}] * 5)), "not an array of numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_photo_gets_its_reason(data, reason):
    with pytest.raises(UnreadableError, match=reason):
        decode(data)


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    for name, side in (("large.png", 13_000), ("bomb.png", 60_000)):
        data = bytearray(saved(DOT, "png"))
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        (tmp_path / name).write_bytes(data)
    with open(tmp_path / "heavy.jpg", "wb") as file:
        file.truncate(4 << 30)
    script = """
import psutil, resource
from vistaray.pipelines.inputs import photos
cap = psutil.Process().memory_info().vms + (60 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for name in ("large.png", "bomb.png", "heavy.jpg"):
    print(*photos.each(lambda path: photos.upright(photos.fetch(path, False), 32), [name]))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == [
        *["over the limit of 150 megapixels"] * 2,
        "over the limit of 100 MB",
    ]


@pytest.fixture
def site():
    asked, release = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path == "/silent":
                release.wait(10)
                return
            flaky = self.path == "/flaky" and len(asked) < 3
            self.send_response(503 if flaky else 404 if self.path == "/gone" else 200)
            self.send_header("ETag", "one")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(b"x" * 5000 if self.path == "/heavy" else b"photo")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        release.set()
        server.shutdown()


def test_a_private_address_is_not_contacted_unless_allowed(site):
    url, asked = site
    for call in (photos.fetch, photos.version):
        with pytest.raises(UnreadableError, match="--allow-private-urls"):
            call(f"{url}/a.jpg", False)
    assert asked == []
    assert photos.fetch(f"{url}/a.jpg", True) == b"photo" and "one" in photos.version(
        f"{url}/a.jpg", True
    )


def test_the_address_check():
    private = [
        "127.0.0.1",
        "10.1.2.3",
        "172.16.0.1",
        "192.168.0.1",
        "169.254.1.1",
        "100.64.0.1",
        "0.0.0.0",
        "224.0.0.1",
    ]
    private += [
        "::1",
        "fe80::1%eth0",
        "fd00::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ]
    assert [address for address in private if web.is_public(address)] == []
    assert web.is_public("93.184.216.34") and web.is_public("2606:2800:220:1::1")


def test_urls_have_retries_a_size_cap_and_a_time_out(site, monkeypatch):
    url, asked = site
    assert photos.fetch(f"{url}/flaky", True) == b"photo" and len(asked) == 3
    monkeypatch.setattr(photos, "MAX_BYTES", 1000)
    monkeypatch.setenv("VISTARAY_OUTAGE_SECONDS", "0.5")
    monkeypatch.setitem(web._pools(True).connection_pool_kw, "timeout", urllib3.Timeout(0.2))
    for path, reason in (
        ("gone", "HTTP 404"),
        ("heavy", "over the limit"),
        ("silent", "timed out"),
    ):
        with pytest.raises(UnreadableError, match=reason):
            photos.fetch(f"{url}/{path}", True)


def test_a_ready_made_feature_may_have_axes_of_length_one():
    assert decode(npy(np.ones((1, 5)))).shape == (5,)
    assert Decoder(0, (1, 5))(npy(np.ones(5))).shape == (1, 5)
