"""What every page of the inbox shares: who may load it, its headers, its templates and its error page."""

import logging
from collections.abc import Callable, Coroutine
from functools import cache
from typing import Annotated, Any
from urllib.parse import parse_qs, quote

from fastapi import Depends, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined

from ....schemas.budget import format_amount
from ....schemas.errors import ChainwrightError
from ....schemas.text import clip, plural, valid_unicode
from ..auth import INBOX, AppState, require_local, require_owner
from ..errors import to_http_error
from . import text

_MAX_FORM_FIELDS = 5_000
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With `no-referrer`, a browser would send our own forms with `Origin: null`.
    "Referrer-Policy": "same-origin",
}

_log = logging.getLogger("chainwright")


class Page(APIRoute):
    """A route that needs a signed-in person, and that reports an error as a page."""

    needs_identity = True

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            state: AppState = request.app.state.shared
            try:
                if state.tokens() is None:
                    require_local(request.headers)
                    require_owner(request)
                _refuse_other_sites(request)
                if self.needs_identity:
                    request.state.identity = state.identify(request)
                response = await handle(request)
            except Exception as error:
                response = _error_page(request, error)
            response.headers.update(_HEADERS)
            return response

        return guarded


class PublicPage(Page):
    """A route that a person can use before signing in."""

    needs_identity = False


def _refuse_other_sites(request: Request) -> None:
    """Let another site link to a page, and nothing more. A browser adds the cookie to its requests too."""
    headers = request.headers
    site = headers.get("sec-fetch-site")
    if request.method == "GET":
        allowed = site in (None, "none", "same-origin") or headers.get("sec-fetch-dest") == "document"
    elif site is not None:
        allowed = site == "same-origin"
    else:
        # Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback.
        allowed = headers.get("origin", "").partition("://")[2].lower() == headers.get("host", "?").lower()
    if not allowed:
        raise HTTPException(403, "this request came from another site, so nothing was done")


def _error_page(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException | RequestValidationError | ChainwrightError):
        _log.error("a page of the inbox failed", exc_info=error)
    problem = to_http_error(error)
    message = request.app.state.shared.redact(clip(problem.detail, 1_000))
    if problem.status_code == 401:
        here = request.scope["raw_path"].decode("latin-1")
        response = render(request, "sign_in", 401, destination=here, problem="", lost_answer=request.method == "POST")
        response.headers.update(problem.headers or {})
        return response
    return render(request, "error", problem.status_code, status=problem.status_code, message=message)


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    values |= {"me": getattr(request.state, "identity", None), "path": request.scope["path"]}
    # A form posts to `?query`. With no action it would keep the fragment, and a browser then ignores `autofocus`.
    html = _templates().get_template(f"{template}.html").render(values, query=request.query_params)
    return HTMLResponse(valid_unicode(html), status)


def redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


def ask_path(ask_id: str) -> str:
    return f"{INBOX}/asks/{quote(ask_id, safe='')}"


def run_path(run_id: str) -> str:
    return f"{INBOX}/runs/{quote(run_id, safe='')}"


async def _read_form(request: Request) -> dict[str, str]:
    """Return a posted form's fields. The values of boxes that share a name are joined by commas."""
    try:
        body = (await request.body()).decode()
        fields = parse_qs(body, keep_blank_values=True, errors="strict", max_num_fields=_MAX_FORM_FIELDS)
    except ValueError:
        raise HTTPException(400, "the form cannot be read") from None
    return {name: ",".join(values) for name, values in fields.items()}


Form = Annotated[dict[str, str], Depends(_read_form)]


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = (text.visible, text.as_json, text.from_json, text.gist, plural, text.duration, text.when)
    environment.filters.update({each.__name__: each for each in (*filters, ask_path, run_path)}, dollars=_dollars)
    return environment


def _dollars(cost: float) -> str:
    return format_amount("cost", cost)
