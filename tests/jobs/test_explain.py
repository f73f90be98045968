import shutil

import pytest
from playwright.sync_api import sync_playwright

import vistaray
from tests.support import QUICK_VISTANET, read_rows

HOSTILE = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def visit():
    """Opens a page on a phone's screen, and checks what every page must hold."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )

        def open_page(path):
            page, requests = (
                browser.new_page(viewport={"width": 360, "height": 700}, offline=True),
                [],
            )
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
            assert page.locator("script, [onerror]").count() == 0 and HOSTILE in page.inner_text(
                "body"
            )
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            assert page.evaluate(
                "document.images.length > 0 && [...document.images].every(i => i.naturalWidth)"
            )
            return page

        yield open_page
        browser.close()


def test_choosing_a_photo_by_keyboard_lights_its_sentence(
    visit, vistanet, reviews, store, tmp_path
):
    rows = read_rows(reviews, "test")
    pizza, cake = (
        next(r for r in rows if r["label"] == "positive" and f"loved the {dish}" in r["text"])
        for dish in ("pizza", "cake")
    )
    both = {
        "id": "both",
        "text": "We sat at table 3. I loved the pizza. I hated the cake.",
        "photos": pizza["photos"] + cake["photos"],
    }
    rows = [
        both,
        cake,
        {"id": HOSTILE, "text": HOSTILE, "photos": [f"/{HOSTILE}.jpg"]},
        pizza | {"label": "negative"},
    ]
    vistaray.explain(vistanet.model_uri, rows, output=tmp_path / "page.html", storage=store)
    page = visit(tmp_path / "page.html")
    assert page.locator("article").first.get_attribute("data-id") == pizza["id"]  # the mistake

    def brightest():
        sentences = page.locator("[data-id=both] .sentence")
        alphas = sentences.evaluate_all(
            "all => all.map(s => parseFloat(getComputedStyle(s).backgroundColor.split(',')[3]))"
        )
        return sentences.nth(alphas.index(max(alphas))).inner_text()

    for key in ("Tab", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert brightest() == "I loved the pizza."
    page.keyboard.press("ArrowRight")
    assert brightest() == "I hated the cake."


def test_the_paper_preset_shows_words_as_written(visit, vistanet, reviews, store, tmp_path):
    model = vistaray.train(
        "vistanet",
        reviews,
        preset="paper",
        set=QUICK_VISTANET | {"epochs": 1},
        name="words",
        storage=store,
    )
    rows = [read_rows(reviews)[0] | {"text": f"I Don’t like it.\n{HOSTILE}"}]
    vistaray.explain(model.model_uri, rows, output=tmp_path / "page.html", storage=store)
    assert visit(tmp_path / "page.html").locator(".sentence").first.locator(
        ".word"
    ).all_inner_texts() == ["I", "Do", "n’t", "like", "it", "."]


def test_dman_shows_maps_neighbours_and_search_results(visit, dman, social, store, tmp_path):
    rows = read_rows(social)[:9]
    rows[0] |= {
        "id": HOSTILE,
        "photo": str(shutil.copy(rows[0]["photo"], tmp_path / '<b onerror="x">\'.jpg')),
    }
    vistaray.explain(dman.model_uri, rows, output=tmp_path / "page.html", limit=4, storage=store)
    cards = visit(tmp_path / "page.html").locator("article")
    assert (
        cards.count() == 4
        and cards.first.locator(".heat").count() == 5
        and cards.first.locator("h3 + div img").count() == 6
    )
    vistaray.index(dman.model_uri, rows, output=tmp_path / "index", storage=store)
    vistaray.search(tmp_path / "index", tag=["cake", "wood"], html=tmp_path / "found.html")
    assert visit(tmp_path / "found.html").locator(".heat").count() == 2 * 9
