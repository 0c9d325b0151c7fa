"""Which interface carries a node's traffic."""

import contextlib
import ipaddress
import socket
import struct
import sys
from collections.abc import Iterator, Mapping

from rankwise.machine import nccl

# From linux/netlink.h, linux/rtnetlink.h and linux/if_addr.h.
_HEADER, _ADDRESS, _ATTRIBUTE = map(struct.Struct, ("IHHII", "BBBBI", "HH"))
_RTM_NEWADDR, _RTM_GETADDR, _REQUEST_DUMP = 20, 22, 0x301
_IFA_ADDRESS, _IFA_LOCAL, _IFA_LABEL = 1, 2, 3


def socket_settings(address: str | None, env: Mapping[str, str]) -> dict[str, str]:
    """Points Gloo and NCCL at the interface that holds this address, which peers can reach.

    Left alone, Gloo goes by the host's name, which may resolve to loopback, and NCCL by the names
    of interfaces, which may pick a bridge or an RDMA network that routes no TCP.
    """
    interface = address and interface_of(address)
    if not address or not interface:
        return {}
    settings, user_settings = {"GLOO_SOCKET_IFNAME": interface}, {*env, *nccl.configured(env)}
    if "NCCL_SOCKET_IFNAME" not in user_settings:
        settings["NCCL_SOCKET_IFNAME"] = f"={interface}"  # exactly, not as a prefix
        if ":" in address and "NCCL_SOCKET_FAMILY" not in user_settings:
            settings["NCCL_SOCKET_FAMILY"] = "AF_INET6"
    return settings


def address_towards(host: str) -> str | None:
    """Our own address on the route to `host`. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None


def interface_of(address: str) -> str | None:
    """The name of the interface that has this address, if one does."""
    wanted = ipaddress.ip_address(address)
    if wanted.is_loopback:
        return "lo" if sys.platform == "linux" else "lo0"
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return next((name for name, packed in _addresses() if packed == wanted.packed), None)
    return None


def _addresses() -> Iterator[tuple[str, bytes]]:
    """Yields each interface's name and packed address, from netlink.

    The standard library has no call for this, and an image may lack `ip`.
    """
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        header = _HEADER.pack(_HEADER.size + _ADDRESS.size, _RTM_GETADDR, _REQUEST_DUMP, 1, 0)
        kernel.send(header + bytes(_ADDRESS.size))
        while True:
            for kind, body in _records(kernel.recv(65536), _HEADER):
                if kind != _RTM_NEWADDR:
                    return
                fields = dict(_records(body[_ADDRESS.size :], _ATTRIBUTE))
                label = fields.get(_IFA_LABEL, b"").rstrip(b"\0").decode(errors="replace")
                name = label or socket.if_indextoname(_ADDRESS.unpack_from(body)[-1])
                yield name, fields.get(_IFA_LOCAL) or fields.get(_IFA_ADDRESS, b"")


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Splits netlink messages or attributes into their types and bodies."""
    while data:
        length, kind = header.unpack_from(data)[:2]
        yield kind, data[header.size : length]
        data = data[(length + 3) & ~3 :]
