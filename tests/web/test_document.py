import re

import pytest

from benchfleet.cli.analyse import report
from benchfleet.errors import BadInput
from benchfleet.web import report as document
from tests.store.warehouse.trials import history
from tests.web.site import HOSTILE, figures_in


@pytest.fixture
def written(site, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_HOME", str(site.settings.home))

    def write(**options):
        report(out := site.settings.home / "new/report.html", **options)
        return re.sub(r"<script>.*?</script>", "", out.read_text(), flags=re.DOTALL)

    return write


def test_a_report_has_every_page_and_needs_no_other_file(site, written, monkeypatch):
    monkeypatch.setattr(document, "_MOST_TRIALS", 2)
    site.load(
        [
            row
            for name in ("jax", "pytorch")
            for row in history([100] * 6 + [130] * 4, job=HOSTILE, parameters={"framework": name})
        ]
    )
    html = written()
    assert re.findall(r"<h1>(.*?)</h1>", html)[:4] == [
        "Last night",
        "Compare by framework",
        "Fleet",
        "History",
    ]
    assert html.count("<h2>Nights") == html.count("<h2>Every metric") == 2 and "<img" not in html
    assert re.search(r"\+(29|30)\.\d%", html) and "the pages of 58 trials" in html
    assert len(figures_in(html)[-1]["data"][0]["x"]) == 10
    targets = {url for url in re.findall(r'<[^>]* (?:href|src)="(.*?)"', html) if not url.startswith("data:")}
    assert targets and targets <= {f"#{name}" for name in re.findall(r'<section id="(.*?)"', html)}


def test_a_report_is_filtered_and_bounded_and_says_so(site, written, monkeypatch):
    site.load([*history([100], job="bert"), *history([100], job="resnet")])
    assert "resnet" not in written(job=["bert"])
    with pytest.raises(BadInput, match="no trial has job"):
        written(job=["bart"])
    monkeypatch.setattr(document, "_HISTORIES_BYTES", 1)
    assert "the histories of 2 cases" in written()


def test_a_report_of_nothing_says_what_to_do(written):
    assert "benchfleet sample" in written()
