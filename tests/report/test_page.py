"""The page, in a real browser."""

import pytest
from msgspec.structs import replace

from tests.cache.samples import PLATFORM, conv
from tests.report.samples import MARKUP_NAMES, result
from tuner.errors import NoCandidateError
from tuner.knob_spaces.limits import Limits
from tuner.measure.recording import SHIPPED_RECORDING, read_recording
from tuner.report import write_report
from tuner.result import TuneFailure
from tuner.settings import resolve
from tuner.tuning.searches import tune_all

pytest.importorskip("plotly", reason="the page needs plotly, from the report extra")
pytest.importorskip("selenium", reason="driving a browser needs selenium, from the test extra")

from tests.report.browser import CHROMEDRIVER, CHROMIUM, Browser

pytestmark = pytest.mark.skipif(
    not (CHROMIUM and CHROMEDRIVER), reason="chromium and chromedriver are not both on the PATH"
)


@pytest.fixture(scope="module")
def browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture
def show(browser, tmp_path):
    """Every page that a test opens must also stay free of errors, and ask for nothing but itself."""
    path = tmp_path / "report.html"

    def show(results):
        write_report(results, path)
        browser.open(path)
        return browser

    yield show
    assert browser.errors() == []
    assert browser.requests() == [path.as_uri()]


def test_a_replayed_search_is_labelled_and_plotted(show):
    items = read_recording(SHIPPED_RECORDING).items[:2]
    results = list(tune_all(items, resolve(), trials=40, replay=SHIPPED_RECORDING))
    page = show(results)
    assert "(replayed)" in page.driver.title
    assert "not measured in this run" in page.all(".notice")[0].text
    assert len(page.wait("[data-plot=roofline] .point")) == 4
    page.all("[data-problem='0'] .name")[0].click()
    timed = sum(trial.time_us is not None for trial in results[0].trials)
    assert len(page.wait(".open [data-plot=progress] .point")) == timed
    assert len(page.wait(".open [data-plot=workspace] .point")) == timed + 2
    assert page.wait(".open [data-plot=engines] .point") and page.wait(".open [data-plot=knobs] .point")
    text = page.all(".open .panel")[0].text
    assert "cuDNN computes" in text and str(results[0].winner.candidate.configs[0]) in text


def test_totals_sorting_and_filtering(show):
    page = show([result("b10", 8, 1, baseline=1990), result("b9", 16, 300), result("a", 32, 2, baseline=20)])
    assert page.each(".total")[:3] == ["8.06 ms", "3.03 ms", "2.66\N{MULTIPLICATION SIGN}"]
    assert page.each(".name") == ["b9", "b10", "a"]  # by the time saved
    headers = {header.get_attribute("textContent"): header for header in page.all(".problems > thead th")}
    for column, order in (
        ("baseline", ["b10", "a", "b9"]),  # 2.00 ms is more than 30.0 us
        ("baseline", ["b9", "a", "b10"]),
        ("problem", ["a", "b9", "b10"]),
    ):
        headers[column].click()
        assert page.each(".name") == order
    page.all("input")[0].send_keys("B M16")
    assert [name.text for name in page.all(".name") if name.is_displayed()] == ["b9"]


def test_only_an_opened_problem_is_drawn(show):
    page = show([result(f"layer {m}", m) for m in range(1, 301)])
    page.wait("[data-plot=roofline] .point")
    assert page.all(".panel svg") == []
    name = page.all(".name")[0]
    name.send_keys("\n")
    page.wait(".open [data-plot=knobs] .point")
    assert len(page.all(".panel .js-plotly-plot")) == 4
    assert "1 wrong" in page.all(".open .panel")[0].text
    name.click()
    assert not page.all(".panel")[0].is_displayed()


def test_a_point_of_the_roofline_opens_its_problem(show):
    from selenium.webdriver import ActionChains

    page = show([result("small", 2), result("large", 4096)])
    point = page.wait("[data-plot=roofline] .point")[-1]
    ActionChains(page.driver).move_to_element(point).pause(0.2).click().perform()
    assert page.wait(".open .name")[0].text == "large"


def test_names_stay_plain_text(show):
    from selenium.webdriver import ActionChains

    platform = replace(PLATFORM, device=replace(PLATFORM.device, name=MARKUP_NAMES[1]))
    names = [*MARKUP_NAMES, "<i>x</i> &lt;", "a\x1b\u202e\udc80"]
    results = [result(name, 8 + number, platform=platform) for number, name in enumerate(names)]
    page = show([*results, TuneFailure(MARKUP_NAMES[0], conv(), 1, NoCandidateError(MARKUP_NAMES[1]))])
    assert page.each(".name") == [*names[:-1], r"a\x1b\u202e\udc80"]
    assert all(name in page.all(".left-out")[0].text for name in MARKUP_NAMES[:2])
    bar = page.wait("[data-plot=shares] .point")[2]
    assert "<i>x</i> &lt; " in page.each("[data-plot=shares] .ytick text")
    ActionChains(page.driver).move_to_element(bar).perform()
    assert MARKUP_NAMES[2] in page.wait(".hovertext")[0].get_attribute("textContent")
    assert page.all("main img, main a, main script, main [onmouseover]") == []
    assert page.driver.execute_script("return window.ran") is None


def test_other_limits_get_totals_of_their_own(show):
    page = show([result(count=2), result(count=5, limits=Limits(deterministic=True), trials=())])
    assert page.each("section .card:first-child .total") == ["40.0 \xb5s", "100.0 \xb5s"]
    page.all("#section-1 .name")[0].click()
    assert "No trials" in page.all(".open .panel")[0].text
    assert page.wait("#section-1 [data-plot=roofline] .point")


@pytest.mark.parametrize("failures", [0, 1])
def test_a_page_with_nothing_tuned(show, failures):
    page = show([TuneFailure("broken", conv(), 1, NoCandidateError("nothing fits"))] * failures)
    assert ("nothing fits" if failures else "There are no results") in page.all("main")[0].text


def test_a_long_formulation_may_wrap_between_its_rewrites(show):
    plain = result()
    candidate = replace(plain.winner.candidate, formulation="patches+as_matmul+split_k256")
    page = show([replace(plain, winner=replace(plain.winner, candidate=candidate))])
    assert page.each("td.winner", "e.innerHTML") == ["patches<wbr>+as_matmul<wbr>+split_k256"]


def test_the_knobs_of_a_long_formulation_keep_their_names(show):
    plain = result()
    [config] = plain.winner.candidate.configs

    def timed(formulation, value):
        configs = (replace(config, knobs=(("UNROLL_LOG2", value),)), config)
        candidate = replace(plain.winner.candidate, formulation=formulation, configs=configs)
        return replace(plain.winner, candidate=candidate, time_us=10.0 + value)

    trials = tuple(timed(f"patches+as_matmul+split_k{k}", value) for k in (128, 256) for value in (0, 1))
    page = show([replace(plain, winner=trials[0], trials=trials)])
    page.all("td.winner")[0].click()
    page.wait(".open [data-plot=knobs] .point")
    labels = page.each(".open [data-plot=knobs] .ytick text")
    assert len(set(labels)) == 2
    assert all(label.strip().endswith("stage 1 UNROLL_LOG2") for label in labels)
