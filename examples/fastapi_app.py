"""Timers inside a FastAPI application. The handler runs on the application's own event loop.

FFSCAN_URL=redis://localhost:6379 uvicorn fastapi_app:app
curl -X PUT 'localhost:8000/carts/17?minutes=15'
"""

import asyncio
import contextlib
import os

from fastapi import FastAPI, HTTPException, Request

import ffscan.aio


async def abandon(ctx: ffscan.ScanContext, item: ffscan.DueItem) -> str:
    await asyncio.sleep(0.01)  # Your database pool or HTTP client would work here too.
    await ctx.client.execute("HSET", b"cart:" + item.member, "state", "abandoned")
    return "abandoned"


# Every worker process of the application can run this scanner.
carts = ffscan.DeadlineScanner(
    name="carts", key="carts:abandon_at", unit="seconds", handler=abandon, handler_timeout=20
)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI):
    url = os.environ["FFSCAN_URL"]
    # With this grace, a restart cuts off no handler, and so repeats none. Only a handler that is
    # running delays the stop. Let your service manager wait a little longer than that.
    cfg = ffscan.Config(url, scanners=[carts], grace=carts.handler_timeout)
    async with ffscan.aio.connect(url) as client, asyncio.TaskGroup() as tasks:
        timers = tasks.create_task(ffscan.aio.run_scanners(cfg))
        yield {"client": client, "timers": timers}
        timers.cancel()  # The task group waits while running handlers finish.


app = FastAPI(lifespan=lifespan)


@app.put("/carts/{cart}")
async def touch(cart: str, request: Request, minutes: float = 15) -> None:
    await carts.schedule(request.state.client, cart, after=minutes * 60)


@app.delete("/carts/{cart}")
async def check_out(cart: str, request: Request) -> bool:
    return await carts.cancel(request.state.client, cart)


@app.get("/healthz")
async def healthz(request: Request) -> None:
    if request.state.timers.done():
        raise HTTPException(503, "the timers have stopped")
