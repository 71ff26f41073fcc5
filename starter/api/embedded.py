"""Serves the inbox, the HTTP API and the codec endpoint beside the embedded server.

    python -m chainwright.starter.api.embedded DESCRIPTOR

The supervisor listens on the port, and starts this process with the socket when the first connection arrives.
"""

import logging
import socket
import sys

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from ...runtime.project import Project
from ...runtime.secrets import mask_logs
from ...runtime.settings import load_settings
from ...runtime.temporal.converter import data_converter
from ...runtime.temporal.seal import require_seal
from ...schemas.errors import ChainwrightError
from ..connection import LazyStore
from ..embedded.ports import load_ports
from .app import create_app
from .auth import AppState, require_local
from .codec import PATHS, create_codec_app, run_server


def main(descriptor: int) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    mask_logs(logging.getLogger())
    project = Project.find()
    if (ports := load_ports(project)) is None:
        sys.exit("error: the project has no ports; run `chainwright up`")
    api, store = create_app(AppState(project, public=False)), LazyStore(project, load_settings(project))
    codec = create_codec_app(store, data_converter(require_seal(project)).payload_codec, ports.ui_url, owner_only=True)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        # A proxy that the owner puts before the inbox connects as the owner, and must not open the codec to everyone.
        for_codec = scope["path"] in PATHS and _is_direct(scope)
        await (codec if for_codec else api)(scope, receive, send)

    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    run_server(route, listener)


def _is_direct(scope: Scope) -> bool:
    try:
        require_local(Headers(scope=scope))
    except HTTPException:
        return False
    return True


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except ChainwrightError as error:
        sys.exit(f"error: {error}")
