"""The services' HTTP API."""

from contextlib import asynccontextmanager
from typing import Annotated

from api import Forbidden, NotCharged
from fastapi import Depends, FastAPI, Header, Query, Request
from fastapi.responses import JSONResponse
from warehouse import Progress, restock, track

import moorline


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with moorline.connect(name="gateway", wait=0) as bus:  # wait=0 starts without a broker
        yield {"bus": bus}


app = FastAPI(lifespan=lifespan)


async def client(request: Request, token: Annotated[str, Header()] = "") -> moorline.Client:
    return request.state.bus.client("warehouse", context={"token": token}, timeout=10)


Warehouse = Annotated[moorline.Client, Depends(client)]


@app.post("/stock/{item}")
async def add_stock(item: str, count: Annotated[int, Query(gt=0, le=1000)], warehouse: Warehouse):
    await warehouse.call(restock, item, count)


@app.get("/orders/{id}")
async def show(id: int, warehouse: Warehouse) -> Progress:
    return await warehouse.call(track, id)


@app.exception_handler(Forbidden)
async def forbidden(request: Request, error: Forbidden):
    return JSONResponse({"error": "wrong token"}, 403)


@app.exception_handler(NotCharged)
async def not_charged(request: Request, error: NotCharged):
    return JSONResponse({"error": f"order {error.order} has not been charged"}, 404)


@app.exception_handler(moorline.MoorlineError)
async def unavailable(request: Request, error: moorline.MoorlineError):
    return JSONResponse({"error": type(error).__name__}, 503)
