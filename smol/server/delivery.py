"""The response to an order: it waits in the queue, then carries the job's events to the client."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from smol.server.errors import ApiError
from smol.server.jobs import Ending, Event, Job, JobQueue
from smol.server.orders import Order
from smol.server.shapes import Shapes, to_json

STALL_SECONDS = 60  # For a client that stays connected but reads nothing.

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


class Delivery(Response):
    """Sends nothing until there is text, so that any failure before that is a real status."""

    def __init__(self, order: Order, model_name: str, jobs: JobQueue) -> None:
        super().__init__()
        self._job, self._shapes, self._jobs = Job(order), Shapes(order, model_name), jobs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._jobs.add(self._job)
        watch = asyncio.create_task(self._watch(receive))
        try:
            event = await self._job.events.get()
            if isinstance(event, ApiError):
                raise event
            if event is not None and self._job.order.streams:
                with suppress(TimeoutError):
                    await self._stream(event, send)
            elif isinstance(event, Ending):
                await json_response(self._shapes.whole(event))(scope, receive, send)
        finally:
            watch.cancel()
            self._jobs.drop(self._job)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._job.events.put_nowait(None)

    async def _stream(self, event: Event, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS.copy()})
        opening = self._shapes.opening()
        while event is not None:
            data, goes_on = opening + self._shapes.events(event), isinstance(event, str)
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": goes_on})
            opening, event = b"", await self._job.events.get() if goes_on else None
