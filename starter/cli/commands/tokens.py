"""The commands that add, list and remove tokens and personal links."""

from contextlib import suppress
from datetime import timedelta
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from ....runtime.project import Project
from ....schemas.errors import RefusedError
from .. import terminal
from ..options import AsJson

if TYPE_CHECKING:
    from ...api.tokens import Token

token = typer.Typer(
    name="token",
    help="Add, list and remove tokens and personal links. A change needs no restart.",
    no_args_is_help=True,
)


class RoleOption(StrEnum):
    SUBMIT = "submit"
    APPROVE = "approve"
    EVENT = "event"


Principal = Annotated[str, typer.Argument(metavar="NAME", help="Whose it is: the name on their runs and answers.")]
Scope = Annotated[
    str | None, typer.Option(help="It sees only this scope's runs.  [default: the network_scope setting]")
]
Expires = Annotated[str, typer.Option(metavar="AGE", help="How long it works, such as 12h or 90d, or never.")]


@token.command("add")
def add_token(
    principal: Principal,
    roles: Annotated[
        list[RoleOption], typer.Option("--role", metavar="ROLE", help="submit, approve or event; repeat it for more.")
    ],
    scope: Scope = None,
    expires: Expires = "never",
) -> None:
    """Print a new token for the HTTP API. From the first one on, every caller needs one.

    \b
    TOKEN=$(chainwright token add shop --role submit --scope billing)
    chainwright token add ana --role approve --scope billing --expires 90d
    """
    terminal.show(_add(principal, roles, scope, _lifetime(expires), link=False))


@token.command("link")
def add_link(
    principal: Principal,
    runs: Annotated[bool, typer.Option("--runs", help="Let them read the scope's runs too.")] = False,
    scope: Scope = None,
    expires: Expires = "30d",
) -> None:
    """Print a personal link that signs its holder in to the inbox, to answer asks.

    From the first link or token on, everyone needs one, you too.

    \b
    chainwright token link ana
    chainwright token link ben --runs --expires 12h
    """
    from urllib.parse import urlsplit

    from ....runtime.settings import load_settings
    from ...connection import Connection

    project, lifetime = Project.find(), _lifetime(expires)
    connection = Connection(project, load_settings(project))
    if connection.serve_url is None and connection.embedded:
        connection.embedded.ensure(fresh_worker=False)
    if (address := connection.serve_url) is None:
        raise RefusedError("set serve_url or CHAINWRIGHT_SERVE_URL to the address at which people reach `serve`")
    roles = [RoleOption.APPROVE, RoleOption.SUBMIT] if runs else [RoleOption.APPROVE]
    terminal.show(f"{address}/inbox/sign-in#{_add(principal, roles, scope, lifetime, link=True)}")
    if urlsplit(address).hostname in ("127.0.0.1", "localhost"):
        terminal.say("it works only on this machine; for others, run `chainwright serve` and set serve_url")


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens and links, with their ids, principals, scopes, roles and expiry."""
    from ...api.tokens import TokenFile

    found = TokenFile(Project.find()).read() or ()
    if as_json:
        terminal.show_json([each.model_dump(mode="json", exclude={"sha256"}) for each in found])
    elif found:
        terminal.show_table([("ID", "PRINCIPAL", "SCOPE", "ROLES", "ADDED", "EXPIRES", "KIND"), *map(_row, found)])
    else:
        terminal.say("no tokens")


@token.command("remove")
def remove_token(token_id: Annotated[str, typer.Argument(metavar="ID", help="From `token list`.")]) -> None:
    """Revoke a token or a link. Removing the last one lets nobody in."""
    from ...api.tokens import TokenFile

    removed = TokenFile(Project.find()).remove(token_id)
    terminal.say(f"removed {_kind(removed)} {removed.id} of {removed.principal}")


def _add(principal: str, roles: list[RoleOption], scope: str | None, lifetime: timedelta | None, *, link: bool) -> str:
    """Add a token, say so, and return its text."""
    from ....runtime.settings import load_settings
    from ...api.tokens import TokenFile

    project = Project.find()
    scope, tokens = load_settings(project).network_scope if scope is None else scope, TokenFile(project)
    is_first = tokens.read() is None
    added, text = tokens.add(principal, scope, [role.value for role in roles], lifetime, link=link)
    until = f", until {_expiry(added)}" if lifetime else ""
    whose = f'of {added.principal}, scope "{added.scope}"{until}'
    terminal.say(f"added {_kind(added)} {added.id} {whose}, to {project.root}; copy it now")
    if is_first:
        terminal.say("the inbox and the API now let in nobody else; for yourself: `chainwright token link NAME --runs`")
    return text


def _lifetime(text: str) -> timedelta | None:
    from ....compiler.durations import parse_duration

    if text == "never":
        return None
    with suppress(ValueError):
        if (nanoseconds := parse_duration(text)) > 0:
            return timedelta(seconds=nanoseconds / 1e9)
    raise RefusedError("--expires takes never, or numbers with the units s, m, h, d or w, as in 30d or 1h30m")


def _row(entry: "Token") -> tuple[str, ...]:
    added = f"{entry.created_at.astimezone():%Y-%m-%d}"
    return entry.id, entry.principal, entry.scope, ", ".join(entry.roles), added, _expiry(entry), _kind(entry)


def _kind(entry: "Token") -> str:
    return "link" if entry.link else "token"


def _expiry(entry: "Token") -> str:
    if entry.expires_at is None:
        return "never"
    return "expired" if entry.expired else f"{entry.expires_at.astimezone():%Y-%m-%d %H:%M}"
