"""Fetching a photo's URL: with time-outs, retries and a size cap, and only from public
addresses."""

import ipaddress
import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from vistaray.pipelines.inputs.hosts import Hosts, ThrottledError
from vistaray.pipelines.storage.outages import TemporaryError, retry_after

TIMEOUT = urllib3.Timeout(connect=5, read=15)
DEADLINE_SECONDS = 60
# urllib3 only follows redirects. `hosts` decides what to try again.
REDIRECTS = urllib3.Retry(
    total=None, connect=0, read=0, status=0, other=0, redirect=5, respect_retry_after_header=False
)
GONE = (404, 410)

hosts = Hosts()


class PrivateAddressError(Exception):
    """Not an OSError, which urllib3 would take for a failed connection."""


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
    pools = urllib3.PoolManager(32, maxsize=32, timeout=TIMEOUT, retries=REDIRECTS)
    if not allow_private:
        pools.pool_classes_by_scheme = {"http": _PublicPool, "https": _PublicSecurePool}
    return pools


@contextmanager
def _response(method: str, url: str, allow_private: bool) -> Iterator[urllib3.BaseHTTPResponse]:
    """One try. A failure, during the block too, is a TemporaryError or else an OSError."""
    try:
        with _pools(allow_private).request(method, url, preload_content=False) as response:
            wait = retry_after(response.headers.get("Retry-After"))
            if response.status == 429 or (response.status in (403, 503) and wait):
                raise ThrottledError(f"HTTP {response.status}", wait)
            yield response
    except PrivateAddressError as error:
        raise OSError(str(error)) from None
    except urllib3.exceptions.HTTPError as error:
        cause = error.reason if isinstance(error, urllib3.exceptions.MaxRetryError) else error
        kind = TemporaryError if _may_pass(cause or error, url) else OSError
        raise kind(str(cause)) from None


def _may_pass(error: Exception, url: str) -> bool:
    errors = urllib3.exceptions
    for inner in (error.__cause__, *error.args):
        if isinstance(inner, ssl.SSLCertVerificationError):
            return False
        if isinstance(inner, socket.gaierror) and inner.errno != socket.EAI_AGAIN:
            return hosts.has_answered(url)  # if it never did, there is no such host
    return isinstance(error, errors.TimeoutError | errors.ProtocolError | errors.SSLError)


def _failure(status: int) -> Exception:
    if status == 408 or (status >= 500 and status != 501):
        return TemporaryError(f"HTTP {status}")
    return (FileNotFoundError if status in GONE else OSError)(f"HTTP {status}")


def _head(url: str, allow_private: bool) -> str:
    with _response("HEAD", url, allow_private) as response:
        response.drain_conn()
    if response.status in GONE or isinstance(_failure(response.status), TemporaryError):
        # Some servers fail at every HEAD, so only GET is believed.
        _get(url, 1, allow_private)
        return ""
    mark = response.headers.get("ETag") or response.headers.get("Last-Modified")
    if response.status != 200 or not mark:
        return ""
    return f"{response.headers.get('Content-Length')} {mark}"


def _get(url: str, limit: int, allow_private: bool) -> bytes:
    deadline = time.monotonic() + DEADLINE_SECONDS
    body = bytearray()
    with _response("GET", url, allow_private) as response:
        if response.status != 200:
            raise _failure(response.status)
        while len(body) < limit and (piece := response.read1(1 << 16, decode_content=True)):
            body += piece
            if time.monotonic() > deadline:
                raise TemporaryError(f"the download took over {DEADLINE_SECONDS} s")
    return bytes(body)


def knock(urls: Iterable[str], allow_private: bool) -> None:
    hosts.knock(urls, partial(_head, allow_private=allow_private))


def version(url: str, allow_private: bool) -> str:
    """What the server says identifies the content; empty if it says nothing or refuses HEAD."""
    head = partial(_head, url, allow_private)
    return hosts.request(url, head, again=head)


def fetch(url: str, limit: int, allow_private: bool) -> bytes:
    """At most `limit` bytes of the body."""
    first_byte = partial(_get, url, 1, allow_private)
    return hosts.request(url, partial(_get, url, limit, allow_private), again=first_byte)
