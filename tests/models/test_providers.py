"""Resolving providers to endpoints. Tests that name a real host only resolve it, and send nothing."""

import tomllib

import pytest

from chainwright.activities.models.client import ModelClient
from chainwright.activities.models.providers import find_endpoint
from chainwright.runtime.settings import Settings


def problem(provider, environ, **backends):
    return ModelClient(Settings(backends=backends), environ).problem(provider)


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        ("", "http://127.0.0.1:11434"),
        ("box", "http://box:11434"),
        ("box:1234", "http://box:1234"),
        (":1234", "http://127.0.0.1:1234"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("http://0.0.0.0:1234/", "http://127.0.0.1:1234"),
        ("::1", "http://[::1]:11434"),
        ("[::]", "http://[::1]:11434"),
        ("[::1]:1234", "http://[::1]:1234"),
        ("http://box", "http://box"),
        ("https://box/ollama/", "https://box/ollama"),
        ("http://box:1234/v1", "http://box:1234"),
        (' "box:1234" ', "http://box:1234"),
        ("https://me:pw@box", "https://box"),
    ],
)
def test_ollama_host_is_read_in_each_of_its_forms(host, origin):
    endpoint = find_endpoint("ollama", Settings(), {"OLLAMA_HOST": host})
    assert (endpoint.url("m"), endpoint.chat_fallback.url("m")) == (
        f"{origin}/api/chat",
        f"{origin}/v1/chat/completions",
    )


KEYS = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY", "OPENROUTER_API_KEY", "MINE"), "k")
BEARER = {"Authorization": "Bearer k"}
GENERATE = "models/m:streamGenerateContent?alt=sse"


@pytest.mark.parametrize(
    ("provider", "environ", "table", "url", "credentials"),
    [
        ("openai", {}, None, "https://api.openai.com/v1/responses", BEARER),
        ("openai", {}, {"protocol": "chat"}, "https://api.openai.com/v1/chat/completions", BEARER),
        ("openai", {"OPENAI_BASE_URL": "http://box/v1"}, None, "http://box/v1/chat/completions", BEARER),
        ("openai", {"OPENAI_BASE_URL": "http://box"}, {"max_concurrency": 2}, "http://box/chat/completions", BEARER),
        ("anthropic", {}, None, "https://api.anthropic.com/v1/messages", {"x-api-key": "k"}),
        ("anthropic", {"ANTHROPIC_BASE_URL": "http://box/v1/"}, None, "http://box/v1/messages", {"x-api-key": "k"}),
        (
            "anthropic",
            {},
            {"base_url": "http://box/v1", "api_key_env": "MINE"},
            "http://box/v1/chat/completions",
            BEARER,
        ),
        ("gemini", {}, None, f"https://generativelanguage.googleapis.com/v1beta/{GENERATE}", {"x-goog-api-key": "k"}),
        ("mine", {}, {"base_url": "http://box/v1?a=b", "protocol": "gemini"}, f"http://box/v1/{GENERATE}&a=b", {}),
        ("mine", {}, {"base_url": "http://box/api", "protocol": "ollama"}, "http://box/api/chat", {}),
        ("ollama", {}, {"protocol": "chat"}, "http://127.0.0.1:11434/v1/chat/completions", {}),
        ("ollama", {"OLLAMA_HOST": "https://box"}, {"api_key_env": "MINE"}, "https://box/api/chat", BEARER),
        ("openrouter", {}, None, "https://openrouter.ai/api/v1/chat/completions", BEARER),
        *(
            (
                "azure",
                {"AZURE_OPENAI_ENDPOINT": f"https://x.openai.azure.com{path}", "AZURE_OPENAI_API_KEY": "k"},
                None,
                "https://x.openai.azure.com/openai/v1/responses",
                {"api-key": "k"},
            )
            for path in ("", "/", "/openai", "/openai/v1/")
        ),
    ],
)
def test_each_provider_has_its_address_and_its_way_of_taking_a_key(provider, environ, table, url, credentials):
    endpoint = find_endpoint(provider, Settings(backends={provider: table} if table else {}), KEYS | environ)
    assert (str(endpoint.url("m")), endpoint.auth_headers) == (url, credentials)


def test_a_models_name_cannot_leave_its_place_in_a_url():
    url = find_endpoint("gemini", Settings(), KEYS).url("../../files?x={y}#")
    assert url.raw_path == b"/v1beta/models/..%2F..%2Ffiles%3Fx%3D%7By%7D%23:streamGenerateContent?alt=sse"


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions", "\n"])
async def test_a_base_url_needs_no_key_and_no_exact_ending(send, make_client, server, ending):
    await send({}, via=make_client({"OPENAI_BASE_URL": server.base_url + ending}))
    assert "authorization" not in server.requests[0].headers


async def test_each_provider_gets_its_own_key_and_no_other(send, make_client, server):
    environ = {"OPENAI_API_KEY": "o", "VLLM_BASE_URL": server.url_for("vllm"), "VLLM_API_KEY": "v\n", "MINE": "m"}
    client = make_client(
        environ,
        openai={"base_url": server.url_for("openai")},
        mine={"base_url": server.url_for("mine"), "api_key_env": "MINE"},
    )
    for provider in ("openai", "vllm", "mine"):
        await send({}, via=client, provider=provider)
    keys = {request.provider: request.headers.get("authorization") for request in server.requests}
    assert keys == {"openai": None, "vllm": "Bearer v", "mine": "Bearer m"}


@pytest.mark.parametrize(
    ("provider", "environ", "fix"),
    [
        ("openai", {}, "set OPENAI_API_KEY"),
        ("openai", {"OPENAI_BASE_URL": "https://api.openai.com/v1", "OPENAI_API_KEY": " "}, "set OPENAI_API_KEY"),
        ("vllm", {}, "set VLLM_BASE_URL"),
        ("mine", {}, "set MINE"),
        ("olama", {}, 'did you mean "ollama"'),
        ("zzz", {}, "use anthropic, azure, claude-cli, gemini, mine, ollama, openai, openrouter, vllm"),
        ("anthropic", {}, "set ANTHROPIC_API_KEY"),
        ("gemini", {}, "set GEMINI_API_KEY"),
        ("openrouter", {}, "set OPENROUTER_API_KEY"),
        ("azure", {}, "set AZURE_OPENAI_ENDPOINT"),
        ("claude-cli", {}, "not on the worker's PATH"),
        ("bedrock", {}, 'provider "bedrock" is not supported'),
        ("vertex-google", {}, 'provider "vertex-google" is not supported'),
    ],
)
def test_a_provider_that_cannot_be_used_says_what_to_do(provider, environ, fix):
    assert fix in problem(provider, environ, mine={"base_url": "http://box/v1", "api_key_env": "MINE"})


def test_an_unknown_protocol_is_reported_with_its_table_and_the_known_names():
    message = problem("mine", {}, mine={"base_url": "http://box/v1", "protocol": "chatt"})
    assert message.startswith('unknown protocol "chatt" under [backends.mine] in chainwright.toml; use chat, responses')


@pytest.mark.parametrize("provider", ["bedrock", "vertex-google", "my.gateway"])
def test_the_suggested_settings_make_a_provider_usable(provider):
    tables = tomllib.loads(problem(provider, {}).partition("\n")[2])["backends"]
    assert problem(provider, {tables[provider]["api_key_env"]: "k"}, **tables) is None


@pytest.mark.parametrize(
    "url",
    [
        "secret:8000/v1",
        "ftp://secret/v1",
        "http:///secret",
        "http://secret:port/v1",
        "http://secret:99999/v1",
        "http://se cret/v1",
        "http://[secret/v1",
        "http://xn--secret/v1\udcff",
        "http://me:12/secret@box/v1",
        "http://me:12?secret@box/v1",
    ],
)
def test_a_bad_url_is_named_by_its_variable_and_not_quoted(url):
    message = problem("openai", {"OPENAI_BASE_URL": url})
    assert "OPENAI_BASE_URL is not a valid URL" in message
    assert "secret" not in message


def test_variables_are_those_that_are_set_and_that_the_provider_reads():
    environ = {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": "", "OLLAMA_HOST": "box", "VLLM_API_KEY": "k", "MINE": "k"}
    client = ModelClient(Settings(backends={"vllm": {"base_url": "http://box", "api_key_env": "MINE"}}), environ)
    found = [client.variables(provider) for provider in ("openai", "ollama", "vllm", "unknown")]
    assert found == [("OPENAI_API_KEY",), ("OLLAMA_HOST",), ("MINE",), ()]


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"),
    [
        ("models.example", "", True),
        ("models.example", "other.example, 10.0.0.0/8", True),
        ("models.example", "other.example, .example", False),
        ("models.example:8443", "*.example", False),
        ("models.example", "*", False),
        ("10.1.2.3", "10.0.0.0/8", False),
        ("localhost:8000", "", False),
        ("127.0.0.2", "", False),
        ("[::1]:8000", "", False),
    ],
)
def test_a_proxy_is_used_for_all_but_loopback_and_no_proxy_hosts(host, no_proxy, proxied):
    environ = {"OPENAI_BASE_URL": f"https://{host}/v1", "HTTPS_PROXY": "proxy.example:3128", "NO_PROXY": no_proxy}
    assert find_endpoint("openai", Settings(), environ).proxy == ("http://proxy.example:3128" if proxied else None)


async def test_a_request_goes_through_the_proxy(send, make_client, server):
    await send({}, via=make_client({"OPENAI_BASE_URL": "http://models.invalid/v1", "http_proxy": server.origin}))
    assert server.requests[0].path == "http://models.invalid/v1/chat/completions"
