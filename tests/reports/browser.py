"""The HTML report in Chromium. `nox -s browser` runs this, and keeps the screenshots."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.reports.shop import HOSTILE, stock
from tests.support.running import cli
from tests.support.servers import Cluster


@pytest.fixture(scope="module")
def report(shared, tmp_path_factory):
    cluster, folder = shared(Cluster), tmp_path_factory.mktemp("report")
    stock(cluster)
    (old := folder / "old.json").write_text(cli("stats", cluster.url, "--format", "json").stdout)
    cli("stats", cluster.url, "--write-policy", policy := folder / "policy.toml")
    cluster.pipe(("SET", f"session:{n}", "x" * 900) for n in range(300, 1200))
    cluster.pipe(("SET", name, "x" * 30_000) for name in HOSTILE)
    flags = "--since", old, "--policy", policy, "--top", 20, "--format", "html"
    (path := folder / "report.html").write_text(cli("stats", cluster.url, *flags).stdout)
    return path


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(chromium, report):
    """Opens the report. Afterwards the page must have asked for nothing and met no error."""
    requests, errors = [], []

    def open_page(width=1200, scheme="light"):
        page = chromium.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(report.as_uri())
        return page

    yield open_page
    assert set(requests) == {report.as_uri()}
    assert errors == []


def test_a_click_sorts_numbers_by_value_and_a_second_turns_them_round(visit):
    page = visit()

    def keys_after_a_click():
        page.locator("#families").get_by_role("button", name="Keys").click()
        cells = page.locator("#families > .scroll tbody td:nth-child(2)").all_inner_texts()
        return [int(each.replace(",", "")) for each in cells]

    descending = keys_after_a_click()
    assert descending[0] == 1200
    assert descending == sorted(descending, reverse=True)
    assert keys_after_a_click() == descending[::-1]
    page.locator("#expiry").get_by_role("button", name="Expiring").click()
    assert page.locator("#expiry td").first.inner_text() == "never"


def test_hostile_names_stay_text(visit):
    page = visit()
    assert page.evaluate("window.hacked") is None
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    names = page.locator("#biggest code").all_inner_texts()
    assert {HOSTILE[0].decode(), HOSTILE[2].decode()} <= set(names)


@pytest.mark.parametrize("width", [320, 1200])
def test_the_treemap_gives_each_family_its_area_and_shows_what_never_expires(visit, width):
    page = visit(width)
    whole, tile = page.locator(".map").bounding_box(), page.locator(".tile").first
    box = tile.bounding_box()
    share = page.locator("#families tbody td:nth-child(4)").first.inner_text()
    area = box["width"] * box["height"] / (whole["width"] * whole["height"])
    assert 100 * area == pytest.approx(int(share.strip().removesuffix("%")), abs=1)
    assert tile.locator("code").inner_text() == "session:*"
    lasting = tile.evaluate("tile => parseFloat(tile.style.getPropertyValue('--lasting'))")
    assert lasting == pytest.approx(75, abs=2)


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [320, 390, 1200])
def test_it_fits_the_screen_and_follows_the_colour_scheme(visit, report, width, scheme):
    page = visit(width, scheme)
    page.screenshot(path=report.with_name(f"{scheme}-{width}.png"), full_page=True)
    page.locator("summary").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")
    assert page.locator("#growth tbody td").first.inner_text() == "session:*"
    assert "900 keys without a TTL" in page.locator("#policy").inner_text()
