"""Decides which web pages may call the server, since any page in a browser can send requests to loopback."""

import re
from collections.abc import Iterable, Mapping

import grpc

from bellwire.connection import is_local
from bellwire.errors import Error, invalid

PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "authorization,content-type,connect-protocol-version,connect-timeout-ms",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "7200",
}


class Origins:
    def __init__(self, allowed: Iterable[str], check_host: bool) -> None:
        self._allowed = set(map(_as_browsers_send, allowed))
        self._check_host = check_host

    def admit(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Refuses a request from a page that is not allowed, and returns the CORS headers for the reply."""
        # This stops DNS rebinding: a page whose name now resolves to loopback still sends that name.
        host = headers.get("Host", "localhost")
        if self._check_host and not _names_loopback(host):
            raise _denied(
                f"without tokens this server answers only to localhost and loopback addresses, "
                f"not to {host!r}; use one of those, or start it with --tokens"
            )
        # Browsers send an Origin with every POST, even from a form. Other clients do not.
        origin = headers.get("Origin")
        if origin is None:
            return {}
        if origin not in self._allowed:
            raise _denied(f"pages from {origin!r} may not call this server; name theirs with --allow-origin")
        return {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}


def _as_browsers_send(origin: str) -> str:
    text = origin.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]+)?", text):
        raise invalid(f"--allow-origin must name one origin, such as http://localhost:8000, not {origin!r}")
    return text.removesuffix({"http": ":80", "https": ":443"}.get(text.partition(":")[0], ""))


def _names_loopback(host: str) -> bool:
    name = re.sub(r":[0-9]+$", "", host).lower()
    # Without the brackets, `is_local` would take a host called "unix" for a Unix socket's address.
    return is_local(f"[{name}]:0")


def _denied(message: str) -> Error:
    return Error(grpc.StatusCode.PERMISSION_DENIED, message)
