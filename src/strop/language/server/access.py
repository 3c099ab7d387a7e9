"""Who may use the server.

Any web page can send requests to a port on its visitor's machine. Its requests name it in `Origin`, or, if it has
pointed its own DNS name at this machine, in `Host`. So both headers are checked, even on loopback.
"""

import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from strop.errors import InputError
from strop.language.server.protocol import Refusal

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def is_loopback(host: str) -> bool:
    """No name is looked up, since it may have another address later."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    key: str | None = None
    hosts: tuple[str, ...] = ()  # further names of this server
    origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.key and not is_loopback(self.host):
            raise InputError(f"other machines may reach {self.host!r}, so it needs a key: set STROP_API_KEY")
        if self.key and not re.fullmatch(r"[!-~]+", self.key):
            raise InputError("a key may only have visible ASCII characters, since it is sent in a header")
        for origin in self.origins:
            if not re.fullmatch(rf"[a-z][a-z0-9+.-]*://{_HOST.pattern}", origin):
                raise InputError(f"an origin is like https://example.com:8443, in lower case, got {origin!r}")

    def check_source(self, headers: Mapping[str, str], local_address: str | None) -> None:
        """`local_address` is the one that the connection came to."""
        match = _HOST.fullmatch(host := headers.get("host", "").lower())
        name = match and (match[1] or match[2])
        names = [local_address, *(name.lower() for name in (self.host, *self.hosts))]
        if not name or not (is_loopback(name) or name in names):
            raise Refusal(403, f"the Host {host!r:.100} is not this server's. --allow-host adds a name")
        if (origin := headers.get("origin")) is not None and origin not in self.origins:
            raise Refusal(403, f"pages from {origin!r:.100} may not use this server. --allow-origin adds a site")

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.key and not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self.key.encode())):
            raise Refusal(401, "the key is missing or wrong", code="invalid_api_key")
