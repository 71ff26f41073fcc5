"""A loopback proxy like the one in front of a hosted Temporal: it terminates TLS and sees the API key."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress

import trustme
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived
from hpack import Decoder

_PREFACE_BYTES, _FRAME_HEAD_BYTES, _HEADERS = 24, 9, 1


class TlsFront:
    def __init__(self, folder):
        self.authorizations = []
        """The Authorization header of each request, or None."""
        authority = trustme.CA()
        self._ca_file = folder / "ca.pem"
        authority.cert_pem.write_to_path(self._ca_file)
        self._context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._context.set_alpn_protocols(["h2"])
        authority.issue_cert("127.0.0.1").configure_cert(self._context)

    def passing_to(self, address):
        """Serve as a proxy to the Temporal server at this address."""

        async def forward(reader, writer):
            replies, requests = await asyncio.open_connection(*address.split(":"))
            back = asyncio.create_task(_copy(replies, writer))
            try:
                await self._record_and_copy(reader, requests)
            finally:
                back.cancel()
                requests.close()

        return self._serving(forward)

    def refusing(self, code):
        """Answer every request with this gRPC status code."""

        async def refuse(reader, writer):
            peer = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
            peer.initiate_connection()
            while data := await reader.read(65536):
                for event in peer.receive_data(data):
                    if isinstance(event, RequestReceived):
                        # A careless server quotes the key.
                        why = f"bad key {dict(event.headers).get('authorization')}"
                        status = {":status": "200", "content-type": "application/grpc", "grpc-status": str(code)}
                        peer.send_headers(event.stream_id, [*status.items(), ("grpc-message", why)], end_stream=True)
                writer.write(peer.data_to_send())

        return self._serving(refuse)

    @asynccontextmanager
    async def _serving(self, handle):
        """Yield the environment variables that a client needs, except for the key."""
        writers = []

        async def accept(reader, writer):
            writers.append(writer)
            with suppress(OSError, EOFError):
                await handle(reader, writer)

        server = await asyncio.start_server(accept, "127.0.0.1", 0, ssl=self._context)
        try:
            yield {
                "TEMPORAL_ADDRESS": f"127.0.0.1:{server.sockets[0].getsockname()[1]}",
                "TEMPORAL_TLS_SERVER_CA_CERT_PATH": str(self._ca_file),
            }
        finally:
            server.close()
            for writer in writers:
                writer.transport.abort()

    async def _record_and_copy(self, reader, writer):
        decoder = Decoder()
        writer.write(await reader.readexactly(_PREFACE_BYTES))
        while True:
            head = await reader.readexactly(_FRAME_HEAD_BYTES)
            body = await reader.readexactly(int.from_bytes(head[:3]))
            if head[3] == _HEADERS:
                self.authorizations.append(dict(decoder.decode(body)).get("authorization"))
            writer.write(head + body)


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
