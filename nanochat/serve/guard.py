"""Who may ask. With a key: whoever has it. Without: whoever can reach the port, but not the web sites they visit.

Any site can make a browser post to 127.0.0.1; the browser then names that site in `Origin`. A site can also point
its own name at 127.0.0.1, which makes the origins match; that name then shows in `Host`.
"""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request

from nanochat.serve.protocol import ApiError


@dataclass(frozen=True)
class Guard:
    key: str | None
    loopback: bool  # else the server has names that we cannot know

    async def check(self, request: Request) -> None:
        headers = request.headers
        if self.key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # In constant time: how long a refusal takes must not tell how much of a guess was right.
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode(), self.key.encode()):
                message = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
                raise ApiError(401, message, code="invalid_api_key")
            return
        host = headers.get("host", "localhost")
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            raise ApiError(403, "Other web sites may not use this server. Behind a proxy, start it with --api-key.")
        if self.loopback and not is_local_name(host):
            raise ApiError(403, "Call this server localhost or 127.0.0.1, or start it with --api-key.")


def is_local_name(host: str) -> bool:
    """One that no stranger's name server has a say in: localhost, or a plain address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
