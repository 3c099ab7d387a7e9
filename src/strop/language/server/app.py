"""The HTTP application."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from strop.errors import StropError
from strop.files.limits import Limit
from strop.language.generation import Reply
from strop.language.prompts import Prompter
from strop.language.server import protocol
from strop.language.server.access import Access
from strop.language.server.protocol import Answer, Query, Refusal
from strop.language.server.scheduler import Event, Job, Scheduler

REQUEST = Limit("STROP_MAX_REQUEST", 1 << 22)  # bytes, which is about a million tokens
_BODY_SECONDS = 30  # or a client that never finishes its request would keep its place


@dataclass
class Service:
    name: str
    prompter: Prompter
    scheduler: Scheduler
    places: int  # for requests, whether they are being read, are waiting or are running
    # A tokenizer takes about a hundred times a text's size, so few may work at once.
    tokenizing: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))


def application(service: Service, access: Access) -> Starlette:
    model = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "strop"}

    async def list_models(request: Request) -> Response:
        return _json({"object": "list", "data": [model]})

    async def get_model(request: Request) -> Response:
        protocol.check_model(request.path_params["name"], service.name)
        return _json(model)

    async def not_routed(request: Request, error: Any) -> Response:
        return _refused(Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.100}"))

    routes = [
        Route("/v1/chat/completions", _Completions(service, chat=True), methods=["POST"]),
        Route("/v1/completions", _Completions(service, chat=False), methods=["POST"]),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
    ]
    middleware = [
        Middleware(_guarded, lambda headers, scope: access.check_source(headers, scope["server"][0])),
        # A browser sends no key when it asks what is allowed.
        Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(_guarded, lambda headers, scope: access.check_key(headers)),
    ]
    handlers: dict[Any, Any] = {HTTPException: not_routed, StropError: lambda request, error: _refused(error)}
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


def _guarded(app: ASGIApp, check: Callable[[Headers, Scope], None]) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            check(Headers(scope=scope), scope)
        except Refusal as refusal:
            await _refused(refusal)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guard


class _Completions:
    """An ASGI endpoint and not a function of a request, so that it lasts until its answer has been sent."""

    def __init__(self, service: Service, *, chat: bool) -> None:
        self._service, self._chat = service, chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        if not service.places:
            raise Refusal(429, "the server's queue is full: try again later", code="rate_limit_exceeded")
        service.places -= 1
        try:
            body = await _body(Request(scope, receive))
            async with service.tokenizing:
                query, reply = await asyncio.to_thread(self._prepare, body)
            await self._answer(query, reply, scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            service.places += 1

    def _prepare(self, body: bytes) -> tuple[Query, Reply]:
        query = protocol.parse(body, self._service.name, chat=self._chat)
        return query, self._service.prompter.reply(query.prompt, **query.settings)

    async def _answer(self, query: Query, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()
        job = Job(reply, lambda event: loop.call_soon_threadsafe(events.put_nowait, event))
        answer = Answer(reply, self._service.name, chat=self._chat)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            events.put_nowait(ClientDisconnect())

        self._service.scheduler.submit(job)
        watcher = asyncio.create_task(watch())
        try:
            if query.stream:
                stream = _server_sent_events(_pieces(events), answer, query.include_usage)
                headers = {"content-type": "text/event-stream", "cache-control": "no-cache"}
                await StreamingResponse(stream, headers=headers).stream_response(send)
            else:
                await _json(answer.whole("".join([text async for text in _pieces(events)])))(scope, receive, send)
        finally:
            self._service.scheduler.cancel(job)
            watcher.cancel()


async def _body(request: Request) -> bytes:
    body, most = bytearray(), REQUEST.value
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise Refusal(413, f"the request has over {most:,} bytes. {REQUEST.variable} sets the limit")
    except TimeoutError:
        raise Refusal(408, f"the request did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)


async def _pieces(events: "asyncio.Queue[Event]") -> AsyncIterator[str]:
    while (event := await events.get()) is not None:
        if isinstance(event, str):
            yield event
        elif isinstance(event, ClientDisconnect):
            raise event
        else:
            if not isinstance(event, StropError):
                logging.getLogger(__name__).error("a reply failed", exc_info=event)
            raise Refusal.of(event)


async def _server_sent_events(pieces: AsyncIterator[str], answer: Answer, include_usage: bool) -> AsyncIterator[str]:
    def event(data: Mapping[str, Any]) -> str:
        return f"data: {json.dumps(data)}\n\n"

    try:
        async for text in pieces:
            yield event(answer.chunk(text))
    except Refusal as refusal:  # the status has been sent already
        yield event(refusal.as_json())
        return
    yield event(answer.chunk("", last=True))
    if include_usage:
        yield event(answer.usage_chunk())
    yield "data: [DONE]\n\n"


def _json(data: Mapping[str, Any], status: int = 200) -> Response:
    """In ASCII, since an error may quote a lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(data), status, media_type="application/json")


def _refused(error: Exception) -> Response:
    refusal = Refusal.of(error)
    return _json(refusal.as_json(), refusal.status)
