"""A link of limited speed to a server on loopback. All connections share its rate, in each direction."""

import asyncio
import contextlib
import socket
import threading
import time

_PIECE = 256 << 10


class _Direction:
    def __init__(self, rate):
        self._rate, self._free_at = rate, 0.0

    async def carry(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(_PIECE):
                now = time.monotonic()
                self._free_at = max(self._free_at, now - 0.02) + len(data) / self._rate
                await asyncio.sleep(self._free_at - now)
                writer.write(data)
                await writer.drain()


@contextlib.contextmanager
def capped(endpoint, rate):
    """Yields the endpoint at the link's near end."""
    up, down, port = _Direction(rate), _Direction(rate), int(endpoint.rpartition(":")[2])

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=_PIECE)
        await asyncio.gather(up.carry(reader, far_writer), down.carry(far_reader, writer))

    async def serve(listener):
        async with await asyncio.start_server(relay, sock=listener, limit=_PIECE):
            await asyncio.to_thread(over.wait)

    listener, over = socket.create_server(("127.0.0.1", 0)), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(serve(listener),))
    thread.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        over.set()
        thread.join()
