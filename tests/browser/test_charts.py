from playwright.sync_api import expect

from benchfleet.campaign.sample import SAMPLE, load_sample
from benchfleet.ingest.pipeline import Ingest
from benchfleet.web.report import report_html
from benchfleet.web.source import Query, Source
from tests.store.warehouse.trials import history
from tests.web.site import HOSTILE


def test_the_sample_is_drawn_under_a_base_url_in_both_themes(site, base_url, page, problems):
    load_sample(Ingest(site.settings))
    page.goto(f"{base_url}?job=resnet50")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator(".chart .xtitle").last).to_have_text("Throughput (images/s)")
    page.locator(".chart").last.locator(".scatterlayer .point").first.hover(force=True)
    expect(page.locator(".hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.up()
    expect(page.locator(".chart .y2title")).to_contain_text("Power")
    assert page.url.startswith(f"{base_url}trial?id=sample")
    expect(background := page.locator(".main-svg").first).to_have_css(
        "background-color", "rgb(255, 255, 255)"
    )
    page.emulate_media(color_scheme="dark")
    expect(background).not_to_have_css("background-color", "rgb(255, 255, 255)")
    assert problems == []


def test_a_probed_trials_steps_are_drawn_within_a_phones_width(site, base_url, page, problems):
    load_sample(Ingest(site.settings))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{base_url}trial?id={min(SAMPLE.glob('campaigns/*/trials/*/probe.jsonl')).parent.name}")
    chart = page.locator("figure", has_text="Step time").locator(".chart")
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".ytitle")).to_have_text("Step time (ms)")
    expect(chart.locator(".legendtext").first).to_have_text("warm-up")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert problems == []


def test_a_report_draws_offline_and_its_names_stay_text(site, page, problems):
    names = {"job": HOSTILE, "throughput": 5, "throughput_unit": HOSTILE, "gpu_energy_j": 9}
    site.load([row for host in (HOSTILE, "b") for row in history([100], host, repetitions=3, **names)])
    (path := site.settings.home / "report.html").write_text(report_html(Source.of(site.settings), Query())[0])
    page.goto(path.as_uri())
    for chart in page.locator(".chart").all():
        chart.scroll_into_view_if_needed()
        expect(chart.locator(".scatterlayer .point").first).to_be_attached()
    expect(page.locator(".legendtext", has_text=HOSTILE).first).to_be_attached()
    assert page.locator("img, .chart a").count() == 0
    assert problems == []
