"""The pages over HTTP. Whoever mounts the app says how a visitor must have logged in."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated
from urllib.parse import quote

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, Response, StreamingResponse

from benchfleet.errors import BadInput, BenchfleetError, NotFound
from benchfleet.results.raw_files import RawFiles
from benchfleet.results.views.trials import find_trial
from benchfleet.settings import Settings
from benchfleet.web.content import (
    EMPTY_PAGE,
    STATIC,
    Choice,
    Link,
    Notice,
    Page,
    Table,
    csv_bytes,
    render_html,
)
from benchfleet.web.pages.campaign import campaign_page
from benchfleet.web.pages.comparison import comparison_page
from benchfleet.web.pages.decisions import NotAllowed, decide, decisions_page
from benchfleet.web.pages.experiments import experiments_page
from benchfleet.web.pages.fleet import fleet_page
from benchfleet.web.pages.history import history_page
from benchfleet.web.pages.last_night import before_any_result, last_night_page
from benchfleet.web.pages.trial import trial_page
from benchfleet.web.pages.why import why_page
from benchfleet.web.prometheus import CONTENT_TYPE, exposition
from benchfleet.web.source import CHOICES, Query, Source, Visitor

_PAGES: dict[str, Callable[[Source, Query], Page]] = {
    "": last_night_page,
    "history": history_page,
    "compare": comparison_page,
    "fleet": fleet_page,
    "trial": trial_page,
    "why": why_page,
    "campaign": campaign_page,
    "experiments": experiments_page,
    "decisions": decisions_page,
}
_FILTERED = {"": "Last night", "history": "History", "compare": "Compare", "fleet": "Fleet"}
_TABS = _FILTERED | {"experiments": "Experiments", "decisions": "Decisions"}
_HEADERS = {
    # Plotly styles its charts inline, and saves a picture through a blob.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-store",
}


def create_app(settings: Callable[[], Settings], logged_in: Callable[..., Visitor | None]) -> FastAPI:
    """Returns the app of all pages. Static files are routes too, as a mount would escape the login."""
    app = FastAPI(dependencies=[Depends(logged_in)], openapi_url=None, redirect_slashes=False)

    def serve(path: str) -> None:
        @app.get(f"/{path}")
        def page(request: Request, visitor: Annotated[Visitor | None, Depends(logged_in)]) -> Response:
            query = Query(tuple(request.query_params.multi_items()))
            return _page_response(lambda: Source.of(settings(), visitor), path, query)

    for path in _PAGES:
        serve(path)

    @app.post("/decisions")
    def decision(
        body: Annotated[bytes, Depends(_json_body)], visitor: Annotated[Visitor | None, Depends(logged_in)]
    ) -> Response:
        try:
            decide(Source.of(settings(), visitor), body)
        except BenchfleetError as error:
            statuses = {NotAllowed: 403, NotFound: 404, BadInput: 400}
            status = next((code for kind, code in statuses.items() if isinstance(error, kind)), 503)
            return JSONResponse({"detail": str(error)}, status, _HEADERS)
        return Response(status_code=204, headers=_HEADERS)

    @app.get("/metrics")
    def metrics(visitor: Annotated[Visitor | None, Depends(logged_in)]) -> Response:
        try:
            content = exposition(Source.of(settings(), visitor))
        except BenchfleetError as error:
            raise HTTPException(503, str(error)) from None
        return Response(content, media_type=CONTENT_TYPE, headers=_HEADERS)

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        if name not in STATIC:
            raise HTTPException(404)
        return FileResponse(STATIC[name], headers=_HEADERS | {"Cache-Control": "private, max-age=3600"})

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


async def _json_body(request: Request) -> bytes:
    """Returns a request's JSON. Another site's page can send a visitor's cookie with other types only."""
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send a decision as application/json.")
    return await request.body()


def _page_response(open_source: Callable[[], Source], path: str, query: Query) -> Response:
    source = None
    names: dict[str, list[str]] = {}
    try:
        source = open_source()
        query.check()
        is_empty, checked = source.is_empty() and path not in ("campaign", "decisions"), query
        if path in _FILTERED:
            names = source.recent_names()
            checked = replace(query, wanted=source.unchecked_filter(query))
            # The fleet also has the hosts that never ran a trial.
            may_be_unknown = is_empty or (path == "fleet" and checked.wanted.values.keys() == {"host"})
            with suppress(BadInput) if may_be_unknown else nullcontext():
                checked = source.with_filter(query, may_be_empty=path == "")
        if is_empty:
            more = fleet_page(source, checked).blocks if path == "fleet" else before_any_result(source)
            page = replace(EMPTY_PAGE, blocks=[*more, *EMPTY_PAGE.blocks])
        else:
            page = _PAGES[path](source, checked)
        return _csv(page, table) if (table := query.one("csv")) else _html(page, path, query, names)
    except BenchfleetError as error:
        notice = Notice(str(error)[:1].upper() + str(error)[1:], "bad")
        if source and isinstance(error, BadInput):
            # A choice that is at fault is dropped, since the form has no field in which to mend it.
            choices = [Choice(name, name, value) for name in CHOICES for value in query.all(name)]
            choices = [choice for choice in choices if repr(choice.chosen) not in str(error)]
            page = Page("That can't be shown", [notice], choices=choices, has_filters=path in _FILTERED)
            return _html(page, path, query, names, 404 if isinstance(error, NotFound) else 400)
        remedy = Notice(
            "The warehouse is `BENCHFLEET_WAREHOUSE`, or else Airflow's Connection `benchfleet_warehouse`. "
            "Check that it is running and that Airflow's API server can reach it, then reload."
        )
        page = Page("The warehouse can't be read", [notice, remedy], has_filters=False)
        return _html(page, path, query, {}, 503)


def _html(page: Page, path: str, query: Query, names: dict[str, list[str]], status: int = 200) -> Response:
    content = render_html(
        "page.html",
        lambda link: link.url,
        csv_url_of=lambda table, _: Link(path, (*query.pairs, ("csv", table.name))).url,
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
    return Response(csv_bytes(tables[name], page), media_type="text/csv", headers=_attachment(f"{name}.csv"))


def _download(raw: RawFiles, name: str) -> Response:
    """Returns a raw file as a download, since a job's HTML would run with the visitor's login if shown."""
    stack = ExitStack()
    file = stack.enter_context(raw.open(name))

    def chunks() -> Iterator[bytes]:
        with stack:
            yield from iter(lambda: file.read(2**20), b"")

    headers = _attachment(PurePosixPath(name).name)
    return StreamingResponse(chunks(), media_type="application/octet-stream", headers=headers)


def _attachment(name: str) -> dict[str, str]:
    return _HEADERS | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
