"""Stop an engine's Python from reaching any address but this machine's own."""

import ipaddress

REFUSED: list[str] = []


def _is_loopback(host: str | bytes | None) -> bool:
    if isinstance(host, bytes):
        host = host.decode()
    if not host or host == "localhost":
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # a name, which a look-up would send away
        return False


def audit(event: str, arguments: tuple) -> None:
    """A hook for sys.addaudithook. The engines swallow such errors, so each is also kept for the test to see."""
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        address = arguments[1]
        if not isinstance(address, tuple):  # a Unix socket
            return
        host = address[0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if not _is_loopback(host):
        REFUSED.append(str(host))
        raise PermissionError(f"{host} is not a loopback address")
