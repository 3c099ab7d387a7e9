"""Runs the application on a socket."""

import asyncio
import socket

import uvicorn

from strop.errors import InputError
from strop.language.server.access import Access
from strop.language.server.app import Service, application

_GRACE_SECONDS = 3  # for clients to take their last error


def listen(access: Access, port: int) -> socket.socket:
    host = "127.0.0.1" if access.host == "localhost" else access.host
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on port {port} of {access.host}: {error.strerror}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server(uvicorn.Server):
    """`run([listener])` serves until Ctrl-C, SIGTERM or `should_exit`."""

    def __init__(self, service: Service, access: Access) -> None:
        config = uvicorn.Config(
            application(service, access),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="warning",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._scheduler = service.scheduler

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._scheduler.close)  # or uvicorn would wait for the replies to end
        await super().shutdown(sockets)
