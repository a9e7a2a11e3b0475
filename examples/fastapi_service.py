"""A FastAPI service whose tenants share two GPUs.

uvicorn examples.fastapi_service:app
curl -H 'X-Tenant: acme' -H 'Content-Type: application/json' -d '{"text": "hello"}' 'localhost:8000/generate?gpus=0.5'
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from apportion import Lease, LeaseError, Scheduler

scheduler = Scheduler(capacity={"gpu": range(2)}, max_waiting=100)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with scheduler:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(LeaseError)
async def refuse(request: Request, error: LeaseError) -> JSONResponse:
    return JSONResponse({"reason": error.reason.code, "detail": str(error)}, error.status)


@asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """The server does not cancel a handler whose client has gone, so it would keep its place in the queue."""
    await request.body()  # The watcher would swallow it.
    scope = anyio.CancelScope()

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    watcher = asyncio.create_task(watch())
    try:
        with scope:
            yield
    finally:
        watcher.cancel()
    if scope.cancelled_caught:
        raise HTTPException(499, "the client has gone")


async def gpu(
    request: Request, x_tenant: Annotated[str, Header()], gpus: float = 1, patience: float = 30
) -> AsyncIterator[Lease]:
    # A real service takes the tenant from its authentication, not from a header that anyone can set.
    async with while_connected(request):
        lease = await scheduler.acquire({"gpu": gpus}, user=x_tenant, timeout=patience)
    try:
        yield lease
    finally:
        lease.release()


class Prompt(BaseModel):
    text: str


@app.post("/generate")
async def generate(prompt: Prompt, lease: Annotated[Lease, Depends(gpu)]) -> dict[str, object]:
    await asyncio.sleep(0.05)  # The model runs here.
    return {"text": prompt.text.upper(), "gpus": lease.units["gpu"], "waited": lease.waited}
