"""Opens the page of a command in a real Chromium, and reads figures back from it."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# The headless shell comes first: the others draw their own tabs and toolbar too, which doubles the time of a test.
BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
HOSTILE = "</script><img src=x onerror=alert(1)>"
UNITS_MS = {"ms": 1, "s": 1e3, "min": 6e4, "h": 3.6e6}


@pytest.fixture(scope="module")
def page():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        assert not os.environ.get("FLEETFIT_REQUIRE_BROWSER"), "CI needs Chromium"
        pytest.skip("Chromium is not installed; on Debian, `apt-get install chromium-headless-shell`")
    with sync_playwright() as playwright:
        # The charts are SVG, so an emulated GPU would only cost time.
        flags = ["--disable-gpu", "--disable-software-rasterizer"]
        opened = playwright.chromium.launch(executable_path=path, args=flags).new_page()
        # On a busy machine, drawing a dozen charts can outlast Playwright's 30 seconds.
        opened.set_default_timeout(180_000)
        yield opened


@pytest.fixture
def report(page, cli, tmp_path):
    """Runs a command, and gives its page and its JSON. Afterwards, nothing may have gone wrong or been fetched."""
    path, faults = tmp_path / "page.html", []
    own_url = re.escape(path.as_uri())
    page.set_viewport_size({"width": 1280, "height": 720})
    listeners = {
        "console": lambda message: faults.append(message.text),
        "pageerror": lambda error: faults.append(str(error)),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
        "request": lambda request: re.match(f"data:|blob:|{own_url}$", request.url) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)

    def run(*parts):
        ran = cli(*parts, "--json --html", path)
        assert ran.status != 2, ran.err
        page.goto(path.as_uri())
        expect(page.locator(".chart:not(:has(.xtitle, .xtick)), .chart:not(:has(.ytitle))")).to_have_count(0)
        assert not re.search(r"\b(None|nan|inf|undefined|NaN)\b(?! with| is)", page.inner_text("main"))
        return page, ran.json

    yield run
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


def numbers(text):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.?\d*", text)]


def ms(text):
    number, unit = re.search(r"([\d,.]+) (ms|s|min|h)\b", text).groups()
    return float(number.replace(",", "")) * UNITS_MS[unit]


def about(value):
    """Pages show three significant digits."""
    return pytest.approx(value, rel=0.006, abs=0.006)


def tile(page, label):
    return page.locator("#answer .tile", has=page.locator(f"dt:text-is('{label}')")).locator(".value").inner_text()


def rows(page, selector):
    return page.eval_on_selector_all(
        f"{selector} tbody tr", "rows => rows.map(r => [...r.cells].map(c => c.innerText))"
    )


def shapes(page, selector):
    return page.locator(f"{selector} .chart").first.evaluate("chart => chart.layout.shapes")


def traces(page, selector):
    return page.locator(f"{selector} .chart").first.evaluate("chart => chart.data")
