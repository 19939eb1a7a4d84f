"""The addresses of the pages, for logs and alerts."""

from urllib.parse import urlencode


def page_url(airflow_url: str, path: str, **query: str) -> str:
    """Returns a page's address. It starts with a slash where Airflow hasn't been told its own."""
    return f"{airflow_url.rstrip('/')}/benchfleet/{path}" + (f"?{urlencode(query)}" if query else "")
