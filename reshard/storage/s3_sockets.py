"""botocore's sockets, spread over an endpoint's addresses, and open to being cut from another thread."""

import contextlib
import random
import socket
import threading
import time
from contextvars import ContextVar
from typing import Any, NamedTuple

from botocore.awsrequest import AWSHTTPConnection, AWSHTTPConnectionPool, AWSHTTPSConnection, AWSHTTPSConnectionPool
from urllib3.exceptions import NewConnectionError
from urllib3.util.connection import allowed_gai_family, create_connection

SHUN_SECONDS = 60.0  # for which an address that was slow or dead is tried last
_shunned: dict[str, float] = {}  # until when, by address


class Limits(NamedTuple):
    """In seconds."""

    connect: float  # to reach one address
    dead: float  # in which the other machine acknowledges nothing, after which the kernel ends the connection

    def socket_options(self) -> list[tuple[int, int, int]]:
        options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
        liveness = {"TCP_KEEPIDLE": 3, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": int(1000 * self.dead)}
        for name, value in liveness.items():
            if hasattr(socket, name):  # macOS lacks some
                options.append((socket.IPPROTO_TCP, getattr(socket, name), value))
        return options


class Line:
    """One attempt's hold on a socket. Once it is cut, the attempt sends nothing and touches no buffer."""

    def __init__(self, limits: Limits, is_fresh: bool) -> None:
        self.limits = limits
        self.is_fresh = is_fresh  # whether it needs a new connection, and not one of the pool's
        self.lock = threading.RLock()
        self.asked_at: float | None = None  # when it asked for a socket, so after any look-up of credentials
        self.address: str | None = None
        self.has_sent = False  # whether its request has begun to leave
        self._socket: socket.socket | None = None
        self._is_cut = False

    def require_uncut(self) -> None:
        if self._is_cut:
            raise ConnectionAbortedError("the attempt was given up")

    def hold(self, held: socket.socket) -> None:
        with self.lock:
            self.require_uncut()
            self._socket = held
            self.has_sent = True

    def release(self) -> None:
        with self.lock:
            self._socket = None

    def cut(self) -> None:
        with self.lock:
            self._is_cut = True
            if self._socket is not None:
                with contextlib.suppress(OSError):  # it is closed already
                    # SSLSocket's own method would turn encryption off under the thread that is sending.
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


LINE = ContextVar[Line]("line")  # of the attempt that this thread makes


def shun(address: str | None) -> None:
    if address is not None:
        _shunned[address] = time.monotonic() + SHUN_SECONDS


def use_in(client: Any) -> None:
    """Give a botocore client these sockets. It has no public way to choose them."""
    client._endpoint.http_session._pool_classes_by_scheme.update(http=_HttpPool, https=_HttpsPool)


def close_in(client: Any) -> None:
    """Close a botocore client's sockets. Its own `close` leaves them to the garbage collector."""
    session = client._endpoint.http_session
    for manager in (session._manager, *session._proxy_managers.values()):
        for key in manager.pools.keys():  # noqa: SIM118  (this mapping cannot be iterated)
            manager.pools[key].close()
    client.close()


def _addresses(host: str, port: int) -> list[str]:
    """The host's addresses in the order to try them: at random, since a resolver's cache gives everyone one order."""
    found = socket.getaddrinfo(host, port, allowed_gai_family(), socket.SOCK_STREAM)
    families = {str(place[0]): family for family, _, _, _, place in found}
    preferred = next(iter(families.values()))  # the resolver knows whether IPv6 works here
    now = time.monotonic()

    def rank(address: str) -> tuple[bool, bool, float]:
        return _shunned.get(address, now) > now, families[address] != preferred, random.random()

    return sorted(families, key=rank)


class _HttpConnection(AWSHTTPConnection):  # type: ignore[misc]
    address: str | None = None

    def _new_conn(self) -> socket.socket:
        """urllib3's own limit on connecting also applies to sending a body, so it cannot be short."""
        line = LINE.get()
        failure = None
        try:
            addresses = _addresses(self._dns_host, self.port)
        except socket.gaierror as error:
            raise NewConnectionError(self, str(error)) from error
        options = [*(self.socket_options or ()), *line.limits.socket_options()]
        for address in addresses:
            line.require_uncut()
            self.address = address
            line.address = address
            try:
                connected = create_connection((address, self.port), line.limits.connect, socket_options=options)
            except OSError as error:
                shun(address)
                failure = error
                continue
            connected.settimeout(self.timeout)
            return connected
        raise NewConnectionError(self, str(failure)) from failure

    def request(self, *arguments: Any, **named: Any) -> None:
        if self.sock is None:
            self.connect()
        line = LINE.get()
        line.address = self.address
        line.hold(self.sock)
        super().request(*arguments, **named)


class _HttpsConnection(_HttpConnection, AWSHTTPSConnection):  # type: ignore[misc]
    pass


class _HttpPool(AWSHTTPConnectionPool):  # type: ignore[misc]
    ConnectionCls = _HttpConnection

    def _get_conn(self, timeout: float | None = None) -> Any:
        connection = super()._get_conn(timeout)
        line = LINE.get()
        line.asked_at = time.monotonic()
        if line.is_fresh:
            connection.close()
        return connection

    def _put_conn(self, connection: Any) -> None:
        if line := LINE.get(None):
            line.release()  # the socket is about to be another attempt's
        super()._put_conn(connection)


class _HttpsPool(_HttpPool, AWSHTTPSConnectionPool):  # type: ignore[misc]
    ConnectionCls = _HttpsConnection
