"""Fetching a photo's URL: with time-outs, retries and a size cap, and only from public
addresses."""

import ipaddress
import socket
import time
from functools import cache

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

TIMEOUT = urllib3.Timeout(connect=5, read=15)
DEADLINE_SECONDS = 60
RETRIES = urllib3.Retry(
    total=None,
    connect=2,
    read=2,
    status=3,
    other=0,
    redirect=5,
    backoff_factor=0.3,
    status_forcelist=(429, 500, 502, 503, 504),
    respect_retry_after_header=False,
)


class PrivateAddressError(Exception):
    """Not an OSError, which urllib3 would retry."""


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(ip, ipaddress.IPv6Address):  # some of these only wrap an IPv4 address
        if ip in ipaddress.ip_network("64:ff9b::/96") or ip in ipaddress.ip_network("::/96"):
            ip = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF)
        else:
            ip = ip.ipv4_mapped or ip.sixtofour or ip
    return ip.is_global and not ip.is_multicast


class _PublicConnection(HTTPConnection):
    def _new_conn(self) -> socket.socket:
        # Connecting to the very address that was checked leaves no room for a second DNS answer.
        # Redirects come through here too.
        found = [str(info[4][0]) for info in socket.getaddrinfo(self.host, self.port)]
        if not all(map(is_public, found)):
            raise PrivateAddressError(
                f"{self.host} is a private address; pass --allow-private-urls to fetch from it"
            )
        address = min(found, key=lambda candidate: ":" in candidate)
        return socket.create_connection((address, self.port), TIMEOUT.connect_timeout)  # type: ignore[arg-type]


class _PublicSecureConnection(_PublicConnection, HTTPSConnection):
    pass


class _PublicPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PublicConnection


class _PublicSecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _PublicSecureConnection


@cache
def _pools(allow_private: bool) -> urllib3.PoolManager:
    pools = urllib3.PoolManager(32, maxsize=32, timeout=TIMEOUT, retries=RETRIES)
    if not allow_private:
        pools.pool_classes_by_scheme = {"http": _PublicPool, "https": _PublicSecurePool}
    return pools


def _request(method: str, url: str, allow_private: bool) -> urllib3.BaseHTTPResponse:
    try:
        return _pools(allow_private).request(method, url, preload_content=False)
    except (urllib3.exceptions.HTTPError, PrivateAddressError) as error:
        raise OSError(str(getattr(error, "reason", error))) from None


def version(url: str, allow_private: bool) -> str:
    """What the server says identifies the content; empty if it says nothing or refuses HEAD."""
    response = _request("HEAD", url, allow_private)
    response.drain_conn()
    if response.status in (404, 410):
        raise OSError(f"HTTP {response.status}")
    mark = response.headers.get("ETag") or response.headers.get("Last-Modified")
    return (
        f"{response.headers.get('Content-Length')} {mark}"
        if mark and response.status == 200
        else ""
    )


def fetch(url: str, limit: int, allow_private: bool) -> bytes:
    """At most `limit` bytes of the body."""
    deadline, body = time.monotonic() + DEADLINE_SECONDS, bytearray()
    with _request("GET", url, allow_private) as response:
        if response.status != 200:
            raise OSError(f"HTTP {response.status}")
        try:
            while len(body) < limit and (piece := response.read1(1 << 16, decode_content=True)):
                body += piece
                if time.monotonic() > deadline:
                    raise OSError(f"the download took over {DEADLINE_SECONDS} s")
        except urllib3.exceptions.HTTPError as error:
            raise OSError(str(error)) from None
    return bytes(body)
