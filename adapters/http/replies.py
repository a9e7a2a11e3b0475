"""JSON replies, in YuniKorn's conventions."""

from __future__ import annotations

import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Final, TypeAlias

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

Json: TypeAlias = dict[str, Any]
Handler: TypeAlias = Callable[[Request], Awaitable[Response]]

JSON: Final = "application/json"


class Refused(Exception):
    """Ends a request with an error status."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    def body(self) -> Json:
        return {"status_code": self.status, "message": str(self), "description": str(self)}

    def response(self) -> Response:
        return Response(encode(self.body()), self.status, self.headers, JSON)


def present(**fields: Any) -> Json:
    """Without the fields that are zero, false or empty."""
    return {name: value for name, value in fields.items() if value}


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A name with a lone surrogate has no UTF-8, but JSON can escape it.
        return json.dumps(value, separators=(",", ":")).encode()


def reply(value: object) -> Response:
    return Response(encode(value), media_type=JSON)


async def listing(chunks: AsyncIterable[list[Json]], before: bytes = b"", after: bytes = b"") -> Response:
    """One JSON array. If it has several chunks, each is made only when the reader has taken the one before."""
    parts = (encode(chunk)[1:-1] async for chunk in chunks if chunk)
    first, second = await anext(parts, b""), await anext(parts, None)
    if second is None:
        return Response(b"%b[%b]%b" % (before, first, after), media_type=JSON)

    async def body() -> AsyncIterator[bytes]:
        yield b"%b[%b,%b" % (before, first, second)
        async for part in parts:
            yield b"," + part
        yield b"]" + after

    return StreamingResponse(body(), media_type=JSON)
