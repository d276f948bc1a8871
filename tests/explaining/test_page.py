"""The page of `explain --html`, in a real browser."""

import itertools
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import onnxfuse
from tests.support.hostile import HOSTILE, with_hostile_names
from tests.support.models import parse

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def opened(browser, tmp_path):
    """Any error in the page, and any request but that for the page itself, fails the test."""
    page, events = browser.new_page(), []
    for event in "pageerror", "console", "request":
        page.on(event, lambda what: events.append(getattr(what, "url", what)))
    path = tmp_path / "page.html"

    def open_page(model, **options):
        onnxfuse.explain(model, device="cpu", html=path, **options)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert events == [path.as_uri()]
    page.close()


def test_group_is_drawn_with_no_box_on_another(opened):
    graph = """(float[N,8] x, float[8] b) => (float[N,8] y, float[N,8] z) <float half = {0.5}> {
        a = Add(x, b)  e = Exp(a)  s = Sin(a)  m = Mul(e, s)  z = Mul(m, half)  y = Sub(z, x) }"""
    page = opened(parse(graph), shapes={"x": [4, 8]})
    expect(page.locator("svg .step")).to_have_count(6)
    expect(page.locator("svg .step").filter(has_text="Mul 0.5")).to_contain_text("float[4,8]")
    expect(page.locator(".op").filter(has_text="Mul")).to_contain_text("2 → 0")
    boxes = [box.bounding_box() for box in page.locator("svg rect").all()]
    assert len(boxes) == 10
    for a, b in itertools.combinations(sorted(boxes, key=lambda box: box["x"]), 2):
        assert a["y"] != b["y"] or a["x"] + a["width"] < b["x"]


def test_five_hundred_groups_are_folded_and_can_be_found(opened):
    ops = itertools.cycle(["Exp", "Sin", "Tanh", "Abs"])
    layers = (
        f"a{k} = {next(ops)}(x{k})  b{k}_ = Neg(a{k})  x{k + 1} = MatMul(b{k}_, x0)" for k in range(500)
    )
    page = opened(parse(f"(float[N,N] x0) => (float[N,N] x500) {{ {' '.join(layers)} }}"))
    expect(page.locator("#groups-count")).to_have_text("500 groups")
    expect(page.locator("#groups summary")).to_have_count(4)
    page.locator("select").select_option(index=1)
    expect(page.locator(".drawing table")).to_contain_text("b4_")
    page.fill("#filter", "b497_")
    expect(page.locator("#groups-count")).to_have_text("1 of 500 groups")
    page.click("#groups summary")
    expect(page.locator("svg .step").first).to_contain_text("Sin")


def test_hostile_names_stay_text(opened):
    model = with_hostile_names(
        parse("(float[N] x) => (float[N] y) { e = Exp(x)  n = Neg(e)  y = acme.Op(n) }")
    )
    model.graph.node[-1].op_type = HOSTILE
    page = opened(model)
    page.click("#left summary")
    assert page.locator("#left li").text_content() == f"node y{HOSTILE}"
    assert page.locator("svg title").first.text_content() == f"x{HOSTILE}"
    assert (page.title(), page.locator("img").count()) == ("model: onnxfuse", 0)
