"""`serve` and `token`."""

import json
import re
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from chainwright.runtime.project import Project
from chainwright.schemas import RefusedError
from chainwright.starter.api.app import ApiServer
from chainwright.starter.api.tokens import TokenFile, find_token
from support.builders import chain, task
from support.command import Command


async def test_a_token_is_shown_once_stored_hashed_and_works_until_it_is_removed(idle_api):
    cli = Command(idle_api.project.root)
    await idle_api.get("/asks")

    text = (await cli("token", "add", "Ana", "--role", "approve")).out.strip()
    (listed,) = (await cli("token", "list", "--json")).json
    headers = {"Authorization": f"Bearer {text}"}

    assert listed.items() >= {"principal": "Ana", "scope": "local", "roles": ["approve"]}.items()
    assert text.rpartition("_")[2] not in idle_api.tokens.file.read_text()
    assert stat.S_IMODE(idle_api.tokens.file.stat().st_mode) == 0o600
    await idle_api.get("/asks", None, 401)
    await idle_api.get("/asks", {"Authorization": f"Bearer {idle_api.tokens.read()[0].sha256}"}, 401)
    await idle_api.get("/asks", headers)
    assert text not in (await cli("token", "remove", text, code=2)).err
    await cli("token", "remove", listed["id"])
    await idle_api.get("/asks", headers, 401)


def test_tokens_added_at_once_are_all_kept(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda n: TokenFile(Project(tmp_path)).add(f"p{n}", "s", ["submit"]), range(16)))

    kept = TokenFile(Project(tmp_path)).read()
    assert [find_token(kept, text) for _, text in added] == [token for token, _ in added]


@pytest.mark.parametrize("name", ["", " ", "a\nb", "\u200b", "x" * 101])
def test_a_principal_must_be_a_name(tmp_path, name):
    with pytest.raises(RefusedError, match="a principal is printable text"):
        TokenFile(Project(tmp_path)).add(name, "scope", ["submit"])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_an_address_beyond_loopback_needs_a_token(tmp_path, host):
    tokens = TokenFile(found := Project(tmp_path))
    for _ in ("never had one", "has none left"):
        with pytest.raises(RefusedError, match="needs a token"):
            ApiServer(found, host, 0)
        tokens.remove(tokens.add("ana", "scope", ["submit"])[0].id)


async def test_a_port_in_use_is_refused(idle_api):
    with pytest.raises(RefusedError, match=r"cannot listen .* in use"):
        ApiServer(Project(idle_api.project.root), "127.0.0.1", int(idle_api.url.rpartition(":")[2]))


@pytest.mark.long
async def test_serve_brings_up_the_embedded_server_and_its_flags_beat_kerfs_file(tmp_path):
    (tmp_path / "workflows").mkdir()
    (tmp_path / "workflows/echo.json").write_text(json.dumps(chain(task("echo"))))
    (tmp_path / "kerf.toml").write_text('[server]\nhost = "0.0.0.0"\nport = 0\n')
    cli = Command(tmp_path)

    assert "needs a token" in (await cli("serve", code=2)).err
    try:
        async with cli.start("serve", "--host", "localhost") as served:
            await served.says("/docs")
            url = re.search(r"serving on (http://127\.0\.0\.1:\d+)", served.stderr_so_far.decode())[1]
            async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
                response = await http.post("/execute", json={"workflow_name": "echo", "input_data": "Hi"})
            served.process.send_signal(signal.SIGINT)
            ended = await served.end()
    finally:
        await cli("down")

    assert response.json() == {"output": "Hi"}
    assert '"POST /execute HTTP/1.1" 200' in ended.exits(130).err
    assert "Traceback" not in ended.err
