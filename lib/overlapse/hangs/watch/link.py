"""Connections between watchers, for a job on several nodes.

The watcher on rank 0's node listens only until it has heard of every rank. Its address and a
one-time key travel through the job's own store. A stranger at that port is given nothing: stacks
travel only towards it, and it carries out no request.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self

from overlapse.hangs.watch.options import Message, encoded

MOST_BYTES = 2**26  # Of a message.
_KEY_BYTES = 32  # Each side shows one half.
_GREETING_SECONDS = 5


class Channel:
    """JSON lines. Sending never waits, and drops what the other end is too far behind for."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    def send(self, **message: Any) -> None:
        transport = self._writer.transport
        if not transport.is_closing() and transport.get_write_buffer_size() < MOST_BYTES:
            self._writer.write(encoded(message))

    async def messages(self) -> AsyncIterator[Message]:
        with contextlib.suppress(OSError, ValueError):
            while line := await self._reader.readline():
                yield json.loads(line)

    def close(self) -> None:
        self._writer.close()


class Door:
    invitation: str
    _server: asyncio.Server

    def __init__(self, serve: Callable[[Channel], Awaitable[None]]) -> None:
        self._serve, self._key = serve, secrets.token_bytes(_KEY_BYTES)

    @classmethod
    async def opened(cls, serve: Callable[[Channel], Awaitable[None]], store_host: str) -> Self:
        door = cls(serve)
        bound, host = await asyncio.to_thread(_own_address, store_host)
        door._server = await asyncio.start_server(
            door._greet, bound, 0, limit=MOST_BYTES, backlog=1024
        )
        port = door._server.sockets[0].getsockname()[1]
        door.invitation = json.dumps({"host": host, "port": port, "key": door._key.hex()})
        return door

    def close(self) -> None:
        self._server.close()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            if await _shows(reader, self._key[: _KEY_BYTES // 2]):
                writer.write(self._key[_KEY_BYTES // 2 :])
                await self._serve(Channel(reader, writer))


async def follow(invitation: str) -> Channel | None:
    """None if it has run out, as one does that an earlier attempt of the job left."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        fields = json.loads(invitation)
        key = bytes.fromhex(fields["key"])
        opening = asyncio.open_connection(fields["host"], fields["port"], limit=MOST_BYTES)
        reader, writer = await asyncio.wait_for(opening, _GREETING_SECONDS)
        writer.write(key[: _KEY_BYTES // 2])
        if await _shows(reader, key[_KEY_BYTES // 2 :]):
            return Channel(reader, writer)
        writer.close()
    return None


async def _shows(reader: asyncio.StreamReader, half: bytes) -> bool:
    with contextlib.suppress(OSError, EOFError):
        shown = await asyncio.wait_for(reader.readexactly(_KEY_BYTES // 2), _GREETING_SECONDS)
        return hmac.compare_digest(shown, half)
    return False


def _own_address(store_host: str) -> tuple[str, str]:
    """Where to listen, and what to call that: the interface that leads to the job's store."""
    host = store_host or socket.gethostname()
    family, _, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # It sends nothing.
        own = route.getsockname()[0]
    if ipaddress.ip_address(own).is_loopback and host not in ("localhost", address[0]):
        return "0.0.0.0", host  # As on Debian, only other nodes know this one's real address.
    return own, own
