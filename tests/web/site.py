"""The pages without Airflow, and ways to read them."""

import csv
import io
import json
import re
from html import unescape

from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from benchfleet.results.analysis import analyse
from benchfleet.results.filters import Filter
from benchfleet.results.migrate import open_warehouse
from benchfleet.store.raw import Store
from benchfleet.store.warehouse.load import load
from benchfleet.web.app import create_app
from benchfleet.web.content import Table, csv_bytes
from benchfleet.web.pages.tables import tables_page
from benchfleet.web.source import Source

HOSTILE = '=1+1</script><img src=x onerror="alert(1)"><a href="https://example.org">x</a>'


class Site:
    def __init__(self, settings, visitor=None):
        self.settings, self.store = settings, Store.of(settings)
        self.client = TestClient(create_app(lambda: settings, lambda: visitor))

    @property
    def warehouse(self):
        return open_warehouse(self.settings)

    def load(self, trials):
        load(self.warehouse, trials)
        analyse(self.warehouse, self.store, None)

    def html(self, path, **query):
        response = self.client.get(f"/{path.lstrip('/')}", params=query or None)
        assert response.status_code == 200, response.text
        return response.text

    def table(self, path, name, **query):
        return list(csv.DictReader(io.StringIO(self.html(path, csv=name, **query).removeprefix("\ufeff"))))

    def buttons(self, path, **query):
        """What each of a page's buttons sends, by its label."""
        forms = re.findall(r"data-body='(.*?)'.*?<button>(.*?)</button>", self.html(path, **query), re.DOTALL)
        return {label: json.loads(body) for body, label in forms}

    def link(self, text, path, **query):
        """The address of a page's first link with this text."""
        return "/" + unescape(re.search(rf'href="([^"]*)">{text}<', self.html(path, **query))[1])

    def decide(self, body, **fields):
        return self.client.post("/decisions", json=body | fields)

    def gauge(self, name, label):
        """Its samples, by their values of one label."""
        families = text_string_to_metric_families(self.html("metrics"))
        samples = (one for family in families for one in family.samples if one.name == f"benchfleet_{name}")
        return {sample.labels[label]: sample.value for sample in samples}

    def figures(self, path, **query):
        return figures_in(self.html(path, **query))


def figures_in(html):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', html)]


def opening_tables(settings, suite, *baseline, **filters):
    """The tables with which a suite's report opens, by title: each one's caption and its CSV's rows."""
    source = Source.of(settings)
    page = tables_page(source, source.results.checked(Filter.of(suite=suite, **filters)), suite, baseline)
    return {
        block.title: (block.caption, csv_rows(csv_bytes(block, page)))
        for block in page.blocks
        if isinstance(block, Table)
    }


def csv_rows(content):
    """A CSV file's rows, with numbers as floats and None for an empty cell."""

    def value(text):
        return float(text) if re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?", text) else text or None

    rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
    return [{name: value(text) for name, text in row.items()} for row in rows]
