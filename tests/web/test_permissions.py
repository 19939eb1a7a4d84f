"""A visitor sees only the suites that they may. `tests/browser` asks a real Airflow for the rights."""

import re
from html import unescape
from urllib.parse import urlsplit

import pytest

from benchfleet.campaign.sample import load_sample
from benchfleet.ingest.pipeline import Ingest
from benchfleet.store.warehouse.query import run_sql
from benchfleet.web.source import Visitor
from tests.store.warehouse.trials import history, trial
from tests.web.nights import campaign, found
from tests.web.site import Site


class Denied(Visitor):
    def __init__(self, suite, *rights):
        self._denied = {(right, suite) for right in rights}

    def may(self, right, suite):
        return (right, suite) not in self._denied


def crawl(site):
    """Each kind of page and CSV file that links lead to."""
    texts, urls = {}, ["./", "metrics"]
    while urls:
        url = urls.pop()
        kind = (urlsplit(url).path, *re.findall(r"csv=\w+|case=|change=", url))
        if kind not in texts and not url.startswith(("../", "static/", "data:")):
            texts[kind] = site.client.get(f"/{url.removeprefix('./')}").text
            urls += map(unescape, re.findall(r'href="([^"]*)"', texts[kind]))
    return texts


def test_no_page_names_a_suite_that_the_visitor_may_not_see(each_site):
    own = {"suite": "secret", "job": "secret-job", "gpu_name": "H100"}
    hidden = [row for host in "bc" for row in history([100] * 12, host, **own)]
    hidden += history([100] * 8 + [130] * 4, "a", **own)
    hidden.append(trial(11, 4, status="failed", **own | found("failed", "rejected", "A secret.")))
    each_site.load([*history([100] * 12, gpu_name="H100"), *hidden])
    campaign(each_site, 11, campaign_id="secret-11", suite="secret", problem="A secret problem.")
    each_site.decide({"subject": "trial", "id": hidden[3].trial_id, "note": "A secret reason."})
    paths = "", "history", "compare", "fleet", "metrics", "decisions"
    assert all("secret" in each_site.html(path) for path in paths)

    site = Site(each_site.settings, Denied("secret", "results"))
    texts = crawl(site)
    assert len(texts) > 15 and [url for url, text in texts.items() if "secret" in text] == []
    [(change_id,)] = run_sql(site.warehouse, "SELECT change_id FROM changes WHERE metric = 'duration_s'")[1]
    for url in (
        "/?suite=secret",
        "/campaign?id=secret-11",
        f"/trial?id={hidden[0].trial_id}",
        f"/history?case={hidden[0].case_id}",
        f"/why?change={change_id}",
        f"/why?b={hidden[0].trial_id}",
        f"/why?a={hidden[0].trial_id}&b={hidden[1].trial_id}",
    ):
        response = site.client.get(url)
        assert response.status_code in (400, 404) and "secret-job" not in response.text, url


@pytest.mark.parametrize(("rights", "status"), [((), 200), (("output",), 403), (("results", "output"), 404)])
def test_a_trials_output_and_files_need_the_right_to_read_logs(site, rights, status):
    load_sample(Ingest(site.settings))
    [(trial_id,)] = run_sql(site.warehouse, "SELECT MIN(trial_id) FROM results WHERE job = 'resnet50'")[1]
    client = Site(site.settings, Denied("sample", *rights)).client
    assert client.get("/raw", params={"id": trial_id, "name": "output.log"}).status_code == status
    assert ("<pre>" in client.get("/trial", params={"id": trial_id}).text) == (status == 200)
