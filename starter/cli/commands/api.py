"""The commands for the HTTP API."""

from enum import StrEnum
from typing import Annotated

import typer

from ....runtime.project import Project
from .. import terminal
from ..options import AsJson
from ..session import wait

_HOST, _PORT = "127.0.0.1", 8000


class RoleOption(StrEnum):
    SUBMIT = "submit"
    APPROVE = "approve"


def serve(
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help=f"Where to listen; beyond loopback it needs tokens.  [default: {_HOST}]"),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help=f"0 is any free one.  [default: {_PORT}]")
    ] = None,
) -> None:
    """Serve the project's workflows over HTTP, with docs at /docs.

    Runs continue when it stops. On a cluster, it needs a worker beside it. The [server] table of a kerf.toml replaces
    the defaults.
    """
    import logging
    import signal

    from ...api.app import ApiServer

    project = Project.find()
    config = project.kerf_config()
    for warning in config.warnings:
        terminal.say(str(warning))
    port = next(each for each in (port, config.port, _PORT) if each is not None)
    server = ApiServer(project, host or config.host or _HOST, port)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for name, level in (("uvicorn.access", logging.INFO), ("uvicorn.error", logging.WARNING)):
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)
    # Uvicorn raises the signal again once it has stopped. The default handler would exit with the last spans unsent.
    signal.signal(signal.SIGTERM, server.handle_exit)
    wait(server.serve())


token = typer.Typer(
    name="token", help="Add, list and remove the HTTP API's tokens. A change needs no restart.", no_args_is_help=True
)


@token.command("add")
def add_token(
    principal: Annotated[str, typer.Argument(metavar="NAME", help="Whose it is: the name on their runs and answers.")],
    roles: Annotated[
        list[RoleOption], typer.Option("--role", metavar="ROLE", help="submit or approve; give it twice for both.")
    ],
    scope: Annotated[
        str | None, typer.Option(help="It sees only this scope's runs.  [default: the network_scope setting]")
    ] = None,
) -> None:
    """Print a new token. From the first one on, every caller needs one.

    \b
    TOKEN=$(chainwright token add shop --role submit --scope billing)
    chainwright token add ana --role approve --scope billing
    """
    from ....runtime.settings import load_settings
    from ...api.tokens import TokenFile

    project = Project.find()
    scope = load_settings(project).network_scope if scope is None else scope
    added, text = TokenFile(project).add(principal, scope, [role.value for role in roles])
    terminal.say(f'added token {added.id} of {added.principal}, scope "{added.scope}", to {project.root}; copy it now')
    terminal.show(text)


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens' ids, principals, scopes and roles."""
    from ...api.tokens import TokenFile

    found = TokenFile(Project.find()).read() or ()
    if as_json:
        terminal.show_json([each.model_dump(mode="json", exclude={"sha256"}) for each in found])
    elif found:
        rows = [
            (each.id, each.principal, each.scope, ", ".join(each.roles), f"{each.created_at.astimezone():%Y-%m-%d}")
            for each in found
        ]
        terminal.show_table([("ID", "PRINCIPAL", "SCOPE", "ROLES", "ADDED"), *rows])
    else:
        terminal.say("no tokens")


@token.command("remove")
def remove_token(token_id: Annotated[str, typer.Argument(metavar="ID", help="From `token list`.")]) -> None:
    """Revoke a token. Removing the last one lets nobody in."""
    from ...api.tokens import TokenFile

    removed = TokenFile(Project.find()).remove(token_id)
    terminal.say(f"removed token {removed.id} of {removed.principal}")
