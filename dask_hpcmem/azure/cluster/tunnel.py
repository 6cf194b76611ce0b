"""Brings a remote scheduler's dashboard to this machine's loopback."""

from __future__ import annotations

import asyncio
from contextlib import closing, suppress

from distributed import Security
from distributed.comm.core import connect

from dask_hpcmem.access import LONGEST_REQUEST, REFUSAL, is_stranger
from dask_hpcmem.azure.node.forwarding import forward
from dask_hpcmem.errors import BadOption

HOST = "127.0.0.1"
_USUAL_PORT = 8787


class Tunnel:
    """Each connection to `port` goes to the scheduler's `AdmissionPlugin`, over mutual TLS."""

    def __init__(self) -> None:
        self.port = 0
        self._target: tuple[str, Security] | None = None
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def listen(self, port: int | None) -> None:
        """Take ``port``; by default Dask's usual one, or else any."""
        for candidate in (_USUAL_PORT, 0) if port is None else (port,):
            with suppress(OSError):
                self._server = await asyncio.start_server(self._accept, HOST, candidate)
                self.port = self._server.sockets[0].getsockname()[1]
                return
        raise BadOption(f"Cannot listen on {HOST}:{port}. Choose another dashboard_port.")

    def lead_to(self, address: str, security: Security) -> None:
        self._target = address, security

    def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in self._connections:
            connection.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.ensure_future(self._carry(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError):  # see is_outage
            if is_stranger(writer.get_extra_info("socket")):
                await reader.read(LONGEST_REQUEST)
                writer.write(REFUSAL)
            elif self._target:
                address, security = self._target
                comm = await connect(address, **security.get_connection_args("client"))
                await comm.write({"op": "hpcmem_dashboard", "reply": False})
                await forward(comm, reader, writer)
