"""The pages over HTTP. Whoever mounts the app says how a visitor must have logged in."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, HTMLResponse, Response, StreamingResponse

from benchfleet.errors import BadInput, BenchfleetError, NotFound
from benchfleet.results.raw_files import RawFiles
from benchfleet.settings import Settings
from benchfleet.web import prometheus, render
from benchfleet.web.content import Choice, Link, Notice, Page, Table
from benchfleet.web.pages.campaign import campaign_page
from benchfleet.web.pages.comparison import comparison_page
from benchfleet.web.pages.fleet import fleet_page
from benchfleet.web.pages.history import history_page
from benchfleet.web.pages.last_night import before_any_result, last_night_page
from benchfleet.web.pages.trial import find_trial, trial_page
from benchfleet.web.pages.why import why_page
from benchfleet.web.source import CHOICES, Query, Source, Visitor

Build = Callable[[Source, Query], Page]
_PAGES: dict[str, Build] = {
    "": last_night_page,
    "history": history_page,
    "compare": comparison_page,
    "fleet": fleet_page,
    "trial": trial_page,
    "why": why_page,
    "campaign": campaign_page,
}
_TABS = {"": "Last night", "history": "History", "compare": "Compare", "fleet": "Fleet"}
_HEADERS = {
    # Plotly styles its charts inline, and saves a picture through a blob.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


def create_app(settings: Callable[[], Settings], logged_in: Callable[..., Visitor | None]) -> FastAPI:
    """Static files are routes too: a mount would escape the login."""
    app = FastAPI(dependencies=[Depends(logged_in)], openapi_url=None, redirect_slashes=False)

    def serve(path: str) -> None:
        @app.get(f"/{path}")
        def page(request: Request, visitor: Annotated[Visitor | None, Depends(logged_in)]) -> Response:
            query = Query(tuple(request.query_params.multi_items()))
            return _page_response(lambda: Source.of(settings(), visitor), path, query)

    for path in _PAGES:
        serve(path)

    @app.get("/metrics")
    def metrics(visitor: Annotated[Visitor | None, Depends(logged_in)]) -> Response:
        try:
            content = prometheus.exposition(Source.of(settings(), visitor))
        except BenchfleetError as error:
            raise HTTPException(503, str(error)) from None
        return Response(content, media_type=prometheus.CONTENT_TYPE, headers=_HEADERS)

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        if name not in render.STATIC:
            raise HTTPException(404)
        return FileResponse(
            render.STATIC[name], headers=_HEADERS | {"Cache-Control": "private, max-age=3600"}
        )

    @app.get("/raw")
    def raw(id: str, name: str, visitor: Annotated[Visitor | None, Depends(logged_in)]) -> Response:
        try:
            Query((("id", id),)).check()
            trial = find_trial(source := Source.of(settings(), visitor), id)
            if not source.visitor.may("output", trial.suite or ""):
                raise HTTPException(403)
            return _download(RawFiles.of(source.results.store, trial), name)
        except (BadInput, OSError):
            raise HTTPException(404, "The store has no such raw file.") from None
        except BenchfleetError as error:
            raise HTTPException(503, str(error)) from None

    return app


def _page_response(open_source: Callable[[], Source], path: str, query: Query) -> Response:
    source = None
    names: dict[str, list[str]] = {}
    try:
        source = open_source()
        query.check()
        query = replace(query, hidden_suites=source.everything.hidden_suites)
        if source.is_empty() and path != "campaign":
            more = fleet_page(source, query).blocks if path == "fleet" else before_any_result(source)
            return _html(replace(render.EMPTY, blocks=[*render.EMPTY.blocks, *more]), path, query, names)
        checked = query
        if path in _TABS:
            names = source.recent_names()
            # The fleet also has the hosts that never ran a trial.
            is_listed = path == "fleet" and query.wanted.values.keys() == {"host"}
            checked = query if is_listed else source.checked(query, may_be_empty=path == "")
        page = _PAGES[path](source, checked)
        return _csv(page, table) if (table := query.one("csv")) else _html(page, path, query, names)
    except BenchfleetError as error:
        notice = Notice(str(error)[:1].upper() + str(error)[1:], "bad")
        if source and isinstance(error, BadInput):
            # Those at fault are left out, since the form has no field in which to mend them.
            kept = [
                (name, value)
                for name in CHOICES
                for value in query.all(name)
                if repr(value) not in str(error)
            ]
            choices = [Choice(name, name, value) for name, value in kept]
            page = Page("That can't be shown", [notice], choices=choices, has_filters=path in _TABS)
            return _html(page, path, query, names, 404 if isinstance(error, NotFound) else 400)
        remedy = Notice(
            "The warehouse is `BENCHFLEET_WAREHOUSE`, or else Airflow's Connection `benchfleet_warehouse`. "
            "Check that it is running and that Airflow's API server can reach it, then reload."
        )
        return _html(
            Page("The warehouse can't be read", [notice, remedy], has_filters=False), path, query, {}, 503
        )


def _html(page: Page, path: str, query: Query, names: dict[str, list[str]], status: int = 200) -> Response:
    content = render.html(
        "page.html",
        lambda link: link.url,
        lambda table, _: Link(path, (*query.pairs, ("csv", table.name))).url,
        page=replace(page, blocks=[*query.warnings(), *page.blocks]),
        path=path,
        query=query,
        names=names,
        tabs=_TABS,
    )
    return HTMLResponse(content, status, _HEADERS)


def _csv(page: Page, name: str) -> Response:
    tables = {block.name: block for block in page.blocks if isinstance(block, Table)}
    if name not in tables:
        raise BadInput(f"this page has no table {name!r}")
    # The mark makes Excel read UTF-8.
    content = render.csv_text(tables[name], page).encode("utf-8-sig")
    return Response(content, media_type="text/csv", headers=_attachment(f"{name}.csv"))


def _download(raw: RawFiles, name: str) -> Response:
    """Never as what it claims to be: a job's HTML would run with the visitor's login."""
    stack = ExitStack()
    file = stack.enter_context(raw.open(name))

    def chunks() -> Iterator[bytes]:
        with stack:
            yield from iter(lambda: file.read(2**20), b"")

    headers = _attachment(PurePosixPath(name).name)
    return StreamingResponse(chunks(), media_type="application/octet-stream", headers=headers)


def _attachment(name: str) -> dict[str, str]:
    return _HEADERS | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
