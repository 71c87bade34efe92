"""The report, opened in headless Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.commands import harness
from tests.support.histories import DIRTY, SETUP, acceptance, grid, rate, record, write
from tests.support.model_histories import (
    LOAD,
    ab_test,
    accepted,
    four_cases,
    recogniser,
    soak,
    timed,
)

HOSTILE = '</script><img src="x" onerror="document.title=1"><!-- | \' &amp;'
REASON = f"first line\n{HOSTILE}"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
# Counts the pixels of a canvas that have the colour of a CSS variable.
COUNT_PIXELS = """(canvas, name) => {
  const wanted = colour(name).match(/\\d+/g).map(Number);
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  const near = (at) => [0, 1, 2].every((i) => Math.abs(data[at + i] - wanted[i]) < 6);
  const matches = (at) => data[at + 3] > 200 && near(at);
  return data.filter((_, at) => at % 4 === 0 && matches(at)).length;
}"""


def fleet():
    for day in range(8):
        versions = {"environment": {"versions": {"driver": "1" if day < 6 else HOSTILE}}}
        window = {"window": DIRTY} if day == 3 else {}
        yield from grid(day, 100 if day < 6 else 70, host=HOSTILE, **versions, **window)
        yield from grid(day, 30, {**SETUP, "emulated": True}, closed=day < 7, route="ort-qnn")
        yield record(day, name=HOSTILE, model=HOSTILE, metrics={HOSTILE: rate([1], unit=HOSTILE)})
    failed = {"outcome": "failed", "reason": REASON, "evidence": {HOSTILE: [{"ids": [7, 8]}]}}
    yield from acceptance(0, "FAIL", {"parity": failed}, host=HOSTILE, model=HOSTILE)
    yield from acceptance(0, None, {"memory": {"outcome": "skipped", "reason": "no sensor"}})


def models():
    yield from four_cases()
    for model, speed in (("org/small", 10), ("org/large", 20)):
        yield from timed(model, "int4", speed, load=LOAD | {"concurrency": 4})
    yield from soak()


def hostile_models():
    changed = {"name": HOSTILE, "answer": HOSTILE, "score": 0, "reference_score": 1}
    limits = {"limits": [{"limit": HOSTILE, "value": 1, "ok": True}]}
    yield from recogniser("a8w8", 0.1, 0.2, [changed])
    for host, speed in (("a", 1), (HOSTILE, 2)):
        yield from accepted(HOSTILE, HOSTILE, 0.1, 1, host=host)
        yield from timed(HOSTILE, HOSTILE, speed, host=host, evidence=limits)
    yield from soak(warning=HOSTILE)
    yield ab_test(label=HOSTILE)


@pytest.fixture(scope="module")
def browser(built):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=built("chromium") / "chromium", args=FLAGS)


@pytest.fixture
def open_report(browser):
    """Return a function that opens the report. Any console error or request fails the test."""
    address = Path("edge-report.html").absolute().as_uri()
    context, problems, requests = browser.new_context(offline=True), [], []

    def open_page(width=1280, scheme="light", history=fleet):
        write(history())
        assert harness("report").status == 0
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert problems == []
    assert requests == [address]


def pixels(canvas, colour):
    return canvas.evaluate(COUNT_PIXELS, colour)


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (375, "dark")])
def test_the_charts_are_drawn_and_fit_the_screen(open_report, width, scheme):
    page = open_report(width, scheme)
    regressed, _, steady = page.locator(".trend canvas").all()

    assert page.locator(".scaling canvas").count() == 4
    assert all(pixels(canvas, "accent") > 10 for canvas in page.locator("canvas").all())
    for mark in ("bad", "warn", "odd"):  # The regression, the dirty run and the new driver.
        assert pixels(regressed, mark) > 5
        assert pixels(steady, mark) == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
    assert (int(red) < 128) == (scheme == "dark")


def test_hostile_names_are_text_and_reasons_are_a_click_away(open_report):
    page = open_report()
    assert page.locator(".host").first.inner_text() == HOSTILE
    assert HOSTILE in page.locator(".card small").first.inner_text()
    assert page.locator(".reason:visible").count() == 0

    page.get_by_label("parity: failed").click()
    assert page.locator(".reason:visible").inner_text() == REASON
    assert "ids: [7,8]" in page.locator("[popover]:visible pre").inner_text()
    page.keyboard.press("Escape")
    page.get_by_label("memory: skipped").click()
    assert page.locator(".reason:visible").inner_text() == "no sensor"
    assert page.locator("img").count() == 0


def test_a_card_follows_its_choices_and_the_pointer(open_report):
    page = open_report()
    card, _, emulated = page.locator(".card").all()
    card.get_by_label("Metric").select_option("ttft_s (regressed)")
    page.locator("#theme").click()
    plot = card.locator(".trend .u-over")
    plot.hover(position={"x": plot.bounding_box()["width"] * 6.3 / 7.6, "y": 50})

    assert "ttft_s over 8 runs; lower is better" in card.inner_text()
    assert f"driver: 1 → {HOSTILE}" in card.locator(".tip:visible").inner_text()
    assert emulated.locator("h3 .tag").all_inner_texts() == ["emulated", "interrupted"]
    assert page.locator(".verdict .tag").all_inner_texts() == ["FAIL", "INTERRUPTED"]


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (375, "dark")])
def test_the_fastest_smallest_and_most_accurate_are_seen_at_a_glance(open_report, width, scheme):
    page = open_report(width, scheme, models)
    winners = page.locator(".winner:visible span")
    assert winners.all_inner_texts() == ["small int4", "large int4", "large float32"]

    circles = {
        point.locator("title").text_content().partition("\n")[0]: point.locator("circle")
        for point in page.locator(".point:visible").all()
    }
    by = {
        key: sorted(circles, key=lambda name: float(circles[name].get_attribute(key)))
        for key in ("cx", "cy", "r")
    }
    assert by["cx"] == ["large float32", "small float32", "large int4", "small int4"]
    assert by["cy"] == ["large float32", "small float32", "large int4", "small int4"]
    assert by["r"][-2:] == ["small float32", "large float32"]
    assert page.locator(".scatter:visible .label").count() == 4
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    speed, temperature = page.locator(".soak canvas").all()
    assert min(pixels(speed, "accent"), pixels(temperature, "teal")) > 100

    page.get_by_label("Load", exact=True).select_option(index=1)
    assert winners.first.inner_text() == "large int4"
    expect(page.locator(".point:visible")).to_have_count(2, timeout=60_000)


def test_hostile_names_are_text_in_every_section(open_report):
    page = open_report(history=hostile_models)
    for section in ("side-by-side", "samples", "limits", "ab", "soak"):
        assert HOSTILE in page.locator(f"#{section}").inner_text()
    assert page.locator(".point").count() == 2
    assert page.locator("img").count() == 0
