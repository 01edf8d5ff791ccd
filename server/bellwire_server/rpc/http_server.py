"""Listens for HTTP, on the event loop that also serves gRPC."""

import logging
import socket
from collections.abc import Iterable, Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from bellwire.errors import invalid, not_now
from bellwire_server.rpc.access import Access
from bellwire_server.rpc.calls import Call
from bellwire_server.rpc.http_calls import HttpCalls
from bellwire_server.rpc.http_origins import Origins


class HttpServer:
    def __init__(
        self,
        table: Mapping[str, Call],
        entry: Access,
        allowed_origins: Iterable[str],
        idle_timeout: float,
        grace: float,
    ) -> None:
        self._tls = entry.tls
        # Under TLS a browser has already checked the name against the certificate.
        origins = Origins(allowed_origins, check_host=not (entry.tokens or entry.tls))
        logger = logging.getLogger(__name__)
        logger.addFilter(_is_the_servers_fault)
        server = web.Server(
            HttpCalls(table, entry.tokens, origins, idle_timeout).handle,
            handler_cancellation=True,
            auto_decompress=False,
            keepalive_timeout=idle_timeout,
            access_log=None,
            logger=logger,
        )
        # aiohttp waits this long twice before it cancels a call.
        self._runner = web.ServerRunner(server, shutdown_timeout=grace / 2)

    async def start(self, address: str) -> str:
        """Starts listening, and returns the URL with the port that was bound."""
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 2**16) or address.startswith("unix:"):
            raise invalid(f"--http must be HOST:PORT, not {address!r}")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server(
                (host.strip("[]"), int(port)),
                family=family,
                dualstack_ipv6=host == "[::]" and socket.has_dualstack_ipv6(),
            )
        except OSError:
            raise not_now(
                f"cannot listen on {address}; is the address this machine's, and is the port free?"
            ) from None
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=self._tls, backlog=socket.SOMAXCONN).start()
        return f"{'https' if self._tls else 'http'}://{host}:{listener.getsockname()[1]}"

    async def stop(self) -> None:
        await self._runner.cleanup()


def _is_the_servers_fault(record: logging.LogRecord) -> bool:
    """Returns False for aiohttp's log records of malformed HTTP, as the line they quote may hold a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
