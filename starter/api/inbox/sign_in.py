"""Signing in and out, and the files that the pages load.

A personal link carries its token after the `#`, which a browser never sends. So no log holds it, and a mail scanner
that follows the link gets only an empty form.
"""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse

from ..auth import INBOX, cookie_name
from .pages import Form, PublicPage, redirect, render

routes = APIRouter(route_class=PublicPage)

_STATIC = {file.name: file for file in (Path(__file__).parent / "static").iterdir()}
_OWN_PAGE = re.compile(rf"{INBOX}(/[\w%~-][\w%~.-]*)*", re.ASCII)
_LONGEST_COOKIE = timedelta(days=400)


@routes.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    return render(request, "sign_in", destination=INBOX, problem="", lost_answer=False)


@routes.post("/sign-in")
async def sign_in(request: Request, form: Form) -> Response:
    """Keep the token of a personal link in a cookie. Each request checks it again, so removing it signs out."""
    text = form.get("link", "").rpartition("#")[2].strip()
    destination = given if _OWN_PAGE.fullmatch(given := form.get("destination", "")) else INBOX
    try:
        token = request.app.state.shared.valid_token(text)
    except HTTPException as refusal:
        if refusal.status_code != 401:
            raise
        problem = refusal.detail.replace("token", "link")
        return render(request, "sign_in", 401, destination=destination, problem=problem, lost_answer=False)
    response = redirect(destination)
    response.set_cookie(
        cookie_name(request),
        text,
        int((token.expires_at - datetime.now(UTC) if token.expires_at else _LONGEST_COOKIE).total_seconds()),
        path=INBOX,
        # Behind a proxy, only the browser knows whether the connection has TLS.
        secure=request.headers.get("origin", "").startswith("https:"),
        httponly=True,
        # With `strict`, a link in a notification would always open the sign-in page.
        samesite="lax",
    )
    return response


@routes.post("/sign-out")
async def sign_out(request: Request) -> Response:
    response = redirect(f"{INBOX}/sign-in")
    response.delete_cookie(cookie_name(request), path=INBOX)
    return response


@routes.get("/static/{name}")
async def static_file(name: str) -> Response:
    if name not in _STATIC:
        raise HTTPException(404, "there is no such file")
    return FileResponse(_STATIC[name])


@routes.get("/{rest:path}")
async def other_page(rest: str) -> Response:
    if rest:
        raise HTTPException(404, "there is no such page")
    return redirect(INBOX)
