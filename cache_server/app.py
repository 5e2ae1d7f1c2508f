"""Route each request, and turn errors into answers."""

import asyncio
import errno
import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from dsprebuild.cache import layout
from dsprebuild.cache.reader import Cache
from dsprebuild.errors import DiskError, DsprebuildError, MissError, UnreachableError, UntrustedError
from dsprebuild.misses.inbox import ROUTE
from dsprebuild.misses.progress import Progress
from dsprebuild.model import document

from .access import Access
from .batching import Batched
from .confined import confined
from .downloads import Downloads, body_response, negotiate, project_page, root_page
from .home import Query, home_page, read_coverage, read_setup
from .metrics import Metrics
from .mirror import Mirror, Upstream
from .paths import Kind, kind_of
from .reports import Reports
from .requirements import Release, requirements_text, wheels_of
from .spool import draft_folder
from .uploads import Intake, Upload

log = logging.getLogger(__package__)

_NO_STORE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_MISSES_SECONDS = 5


class Site(NamedTuple):
    """A site says what one server offers, and to whom."""

    cache: Cache
    access: Access
    trusted_keys: list[bytes]
    wheel_limit: int
    public_url: str | None
    upstream: Sequence[Cache] = ()
    refresh: float = 10  # the seconds for which a mirror believes an upstream index
    takes_reports: bool = True


def make_app(site: Site, scratch: Path) -> Starlette:
    handlers = _Handlers(site._replace(cache=confined(site.cache)), scratch)
    routes = [
        # These come first only for speed: nodes ask for little else, and routes are tried in order.
        Route(f"/{layout.INDEXES}{{rest:path}}", handlers.download),
        Route(f"/{layout.WHEELS}{{rest:path}}", handlers.download),
        Route("/simple/{name}/", handlers.project),
        Route("/simple/{name}", handlers.add_slash),
        Route("/simple/{stack}/{name}/", handlers.project),
        Route("/simple/", handlers.projects),
        Route("/simple", handlers.add_slash),
        Route("/healthz", handlers.health),
        Route("/metrics", handlers.metrics),
        Route(f"/{ROUTE}", handlers.misses),
        Route(f"/{ROUTE}", handlers.report, methods=["POST"]),
        Route("/pins/{stack}/{name}.txt", handlers.requirements),
        Route("/", handlers.home),
        Route("/{path:path}", handlers.download),
        Route("/{path:path}", handlers.upload, methods=["PUT"]),
    ]
    return Starlette(
        routes=routes,
        exception_handlers={
            HTTPException: handlers.refusal,
            ClientDisconnect: handlers.refusal,
            DsprebuildError: handlers.fault,
            OSError: handlers.fault,
        },
    )


class _Handlers:
    def __init__(self, site: Site, scratch: Path) -> None:
        self._site = site
        self._scratch = scratch
        self._metrics = Metrics()
        own = site.cache.storage
        self._upstream = [Upstream(each.storage, own, scratch, site.refresh) for each in site.upstream]
        mirror = Mirror(own, self._upstream) if site.upstream else None
        served, shown = Cache(mirror or own), Cache(Mirror(own, self._upstream, is_for_display=True) if mirror else own)
        self._downloads = Downloads(own, scratch, mirror)
        self._reports = Reports(site.cache, shown, site.upstream, site.trusted_keys, self._metrics.missed_ops)
        self._shown: list[Progress] = []
        self._intake = Intake(site.cache, site.trusted_keys)
        self._publishing = ThreadPoolExecutor(8)  # Publishers get their own threads, so they can't hold up readers.
        self._folders = Batched(served.storage.folders)
        self._coverage = Batched(partial(read_coverage, shown, site.trusted_keys))
        self._setup = Batched(partial(read_setup, site.cache, site.trusted_keys))
        self._wheels = Batched(partial(wheels_of, served, site.trusted_keys))
        self._probe = Batched(Cache.exists)
        self._has_existed = site.cache.exists()

    async def home(self, request: Request) -> Response:
        self._site.access.require_reader(request)
        coverage, misses = await asyncio.gather(self._coverage(Query.parse(request.url.query)), self._progress())
        is_cut_off = any(upstream.is_down for upstream in self._upstream)
        setup = await self._setup(url := self._url(request))
        return await asyncio.to_thread(home_page, coverage, misses, setup, url, self._site.access, is_cut_off)

    async def requirements(self, request: Request) -> Response:
        self._site.access.require_reader(request)
        release = Release(**request.path_params)
        try:
            wheels = kind_of(layout.ops_index(release.stack)) and await self._wheels(release)
        except MissError:
            raise HTTPException(
                404, "The cache lacks dsprebuild's own wheel. Any `dsprebuild build` adds it."
            ) from None
        except UntrustedError:
            advice = "Any `dsprebuild build` with this server's dsprebuild adds one."
            raise HTTPException(404, f"The cache has no trusted wheel of dsprebuild itself. {advice}") from None
        if not wheels:
            return _not_found()
        return PlainTextResponse(requirements_text(wheels, self._url(request)), headers=_NO_STORE)

    async def misses(self, request: Request) -> Response:
        self._site.access.require_reader(request)
        reports = [json.loads(report.dump()) for report in await self._reports.all()]
        return Response(document.dump(misses=reports), 200, _NO_STORE, "application/json")

    async def report(self, request: Request) -> Response:
        self._site.access.require_reader(request)
        if not self._site.takes_reports:
            raise HTTPException(405, "This server takes no reports: report_misses is off.", {"Allow": "GET, HEAD"})
        await self._reports.take(request)
        return PlainTextResponse("reported\n")

    async def health(self, request: Request) -> Response:
        if await self._probe(self._site.cache):
            self._has_existed = True
        elif self._has_existed:
            raise UnreachableError(f"The cache at {self._site.cache} is gone.", fix="Check that its disk is mounted.")
        return PlainTextResponse("ok\n", headers=_NO_STORE)

    async def metrics(self, request: Request) -> Response:
        self._site.access.require_reader(request)
        return self._metrics.response(await self._progress(), self._url(request))

    async def add_slash(self, request: Request) -> Response:
        """Redirect to a relative address, which stays right behind a reverse proxy."""
        return RedirectResponse(f"./{request.path_params.get('name', 'simple')}/", 301)

    async def projects(self, request: Request) -> Response:
        self._site.access.require_reader(request)
        names = [name for name in await self._folders(layout.PAGES) if kind_of(layout.page(name))]
        media_type = negotiate(request.headers.get("Accept", ""))
        return body_response(request, root_page(names, media_type), Kind.PAGE, media_type)

    async def project(self, request: Request) -> Response:
        name, stack = canonicalize_name(request.path_params["name"]), request.path_params.get("stack")
        path = layout.page(f"{stack}/{name}" if stack else name)
        # uv asks about every package and gives up on anything but a 404, so no token or storage is involved.
        if not kind_of(path):
            return _not_found()
        self._site.access.require_reader(request)
        if not (stored := await self._downloads.document(path)):
            return self._counted(Kind.PAGE, None)
        media_type = negotiate(request.headers.get("Accept", ""))
        page = project_page(name, stored, media_type)
        return self._counted(Kind.PAGE, body_response(request, page, Kind.PAGE, media_type))

    async def download(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix("/")
        if not (kind := kind_of(path)):
            return _not_found()
        self._site.access.require_reader(request)
        return self._counted(kind, await self._downloads.respond(request, path, kind))

    async def upload(self, request: Request) -> Response:
        upload = Upload(request, request.path_params["path"])
        try:
            self._site.access.require_publisher(request)
            kind = upload.writable_kind()
            with draft_folder(self._scratch) as folder:
                await upload.save(file := Path(folder, upload.path.rpartition("/")[2]), kind, self._site.wheel_limit)
                taking = self._publishing.submit(self._intake.take, kind, upload.path, file, upload.may_replace)
                result = await asyncio.wrap_future(taking)
        except (HTTPException, OSError):
            await upload.drain()
            raise
        self._metrics.uploads.labels(kind.label, result).inc()
        if result == "created" and kind in (Kind.MANIFEST, Kind.REVOCATION, Kind.HOOK):
            log.info("Published %s from %s", upload.path, request.client and request.client.host)
        return PlainTextResponse(f"{result}\n", {"created": 201, "written": 200, "exists": 412}[result])

    async def refusal(self, request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            error = HTTPException(400, "The upload was cut short.")
        self._metrics.refusals.labels(error.status_code).inc()
        if request.method == "PUT":
            log.warning("Refused %r: %r", request.scope["path"][:300], error.detail)
        return PlainTextResponse(f"{error.detail}\n", error.status_code, error.headers)

    async def fault(self, request: Request, error: Exception) -> Response:
        """The details name our storage, so they go to the log and not to the client."""
        self._metrics.faults.inc()
        log.error("%s %r failed: %s", request.method, request.scope["path"], error)
        if isinstance(error, DiskError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return PlainTextResponse("The server's disk or storage is full. Its log says which.\n", 507)
        return PlainTextResponse("The storage behind this server failed. The server's log has the cause.\n", 503)

    async def _progress(self) -> list[Progress]:
        """The page and the metrics are wanted most when the storage is in trouble, so the last answer will do."""
        try:
            self._shown = await asyncio.wait_for(self._reports.progress(), _MISSES_SECONDS)
        except (asyncio.TimeoutError, DsprebuildError) as error:
            log.warning("Cannot read the misses: %s", str(error) or "the storage is slow")
        return self._shown

    def _url(self, request: Request) -> str:
        return self._site.public_url or str(request.base_url).rstrip("/")

    def _counted(self, kind: Kind, response: Response | None) -> Response:
        (self._metrics.hits if response else self._metrics.misses)[kind].inc()
        return response or _not_found()


def _not_found() -> Response:
    """No proxy may remember this answer, since the file can be published a moment later."""
    return PlainTextResponse("Not in this cache.\n", 404, _NO_STORE)
