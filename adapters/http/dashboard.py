"""The dashboard's routes. Only the page itself is public: the form of its state may change."""

from __future__ import annotations

from functools import partial
from importlib.resources import files
from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from apportion.adapters.http.cached import Cached
from apportion.adapters.http.guard import InProgress
from apportion.adapters.http.overview import Overview, survey
from apportion.adapters.http.replies import Handler, Refused, reply
from apportion.adapters.http.site import Site
from apportion.core.time import MILLISECOND
from apportion.core.views import DescribeCluster

LONGEST_WAIT_SECONDS: Final = 15.0
MAX_WAITING_PAGES: Final = 100
MAX_SEARCH: Final = 256


def _asset(name: str, media_type: str) -> Handler:
    content = files(__package__).joinpath(name).read_bytes()

    async def asset(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return asset


class Dashboard:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._in_progress = InProgress()
        self._overviews: dict[str, Cached[Overview]] = {}

    def routes(self) -> dict[str, Handler]:
        return {
            "/": _asset("dashboard.html", "text/html"),
            "/dashboard/dashboard.css": _asset("dashboard.css", "text/css"),
            "/dashboard/dashboard.js": _asset("dashboard.js", "text/javascript"),
            "/dashboard/state": self._state,
        }

    async def _state(self, request: Request) -> Response:
        site, asked = self._site, request.query_params
        memory = site.memory
        if asked.get("after") == memory.version:
            with self._in_progress.count("open dashboards", MAX_WAITING_PAGES):
                await memory.changed(memory.events, LONGEST_WAIT_SECONDS)

        clusters = await site.source.inspect(DescribeCluster())
        names = [partition.name for cluster in clusters for partition in cluster.config.partitions]
        if not names:
            raise Refused(503, "the scheduler has no configuration yet")
        name = asked["partition"] if asked.get("partition") in names else names[0]
        self._overviews = {each: self._overviews.get(each) or Cached(partial(survey, site, each)) for each in names}
        overview = await self._overviews[name].get()
        search = asked.get("search", "")[:MAX_SEARCH]
        return reply(
            {
                **await overview.matching(search),
                "now": site.source.now() // MILLISECOND,
                "ticking": site.source.ticking,
                "partitions": names,
                "partition": name,
                "search": search,
            }
        )
