import asyncio
import io
import json
import logging
import os
from urllib.parse import quote, quote_plus

import pytest

from chainwright.runtime.processes.log_relay import LogRelay
from chainwright.runtime.secrets import (
    declare_secret,
    given_to_call,
    mask_call_error,
    mask_data,
    mask_logs,
    mask_secrets,
)
from chainwright.runtime.variables import expand_variables

KEY = 'sk/"é 4f9a\\c27e+'


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", KEY)


@pytest.mark.parametrize("mask", [mask_secrets, mask_data])
def test_a_secret_is_masked_however_it_is_escaped(mask):
    escaped = json.dumps(KEY)[1:-1]
    forms = [KEY, escaped, escaped.replace("/", "\\/"), repr(KEY)[1:-1], quote(KEY, safe=""), quote_plus(KEY)]
    assert [mask(f"<{form}>") for form in forms] == ["<***>"] * len(forms)


def test_data_keeps_its_shape_and_loses_the_secret_from_keys_and_values():
    assert mask_data({KEY: [1, None, {"a": f"x{KEY}"}]}) == {"***": [1, None, {"a": "x***"}]}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("POSTGRES_PASSWORD", "postgres"),
        ("MAX_TOKENS", "10000000"),
        ("SSH_AUTH_SOCK", "/run/user/1000/agent.1"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/app/account.json"),
        ("AUTH_URL", "https://login.example.com"),
        ("TOKEN_FILE", "token-2.txt"),
        ("KEYBOARD", "dvorak-intl-2"),
        ("JIRA_PROJECT_KEY", "PLATFORM"),
        ("SORT_KEY", "created_at"),
        ("PARTITION_KEY", "customerId"),
        ("S3_KEY", "reports/2025/sales.csv"),
        ("GIT_CONFIG_KEY_0", "safe.directory"),
        ("AUTH_PROVIDER", "google-oauth2"),
        ("AUTH0_AUDIENCE", "https://api.example.com"),
        ("CSV_HEADER", "name,email,plan"),
        ("OPENAI_API_KEY", "lm-studio"),
    ],
)
def test_a_value_that_a_result_may_hold_by_chance_is_left_in_it(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert expand_variables(f"${{{name}}}", os.environ, under=name) == value
    assert mask_data([f"about {value}"]) == [f"about {value}"]


@pytest.mark.parametrize(
    ("name", "value", "echoed"),
    [
        ("DATABASE_URL", "postgres://app:Zq81-kk02x@db/app", "Zq81-kk02x"),
        ("AUTH_HEADER", "Bearer 81f0-aa93c", "81f0-aa93c"),
        ("PRIVATE_KEY", f"-----BEGIN KEY-----\n{'Ab1' * 20}\n-----END KEY-----", "Ab1" * 20),
        (
            "AWS_SECRET_ACCESS_KEY",
            "/k7MDENGbPxRfiCY/wJalrXUtnFEMI9aB3cD4eF5",
            "/k7MDENGbPxRfiCY/wJalrXUtnFEMI9aB3cD4eF5",
        ),
    ],
)
def test_the_secret_part_of_a_variable_is_masked_alone(monkeypatch, name, value, echoed):
    monkeypatch.setenv(name, value)
    assert mask_data(f"<{echoed}>") == "<***>"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OPENAI_API_KEY", "sk-planted-in-a-test"),
        ("DB_PASSWORD_PROD", "correct-horse-battery"),
        ("DESK_TOKEN", "open_sesame"),
        ("STRIPE_KEY", "sk_live_4eC39HqLyjWDarjtT1zdp7dc"),
        ("MAPS_KEY", "3f2504e0-4f89-11d3-9a0c-0305e82c3301"),
        ("TOKEN_OF_DESK", "xKqPzRwLmNbVcXtY"),
    ],
)
def test_words_under_a_name_that_leaves_no_doubt_are_masked_and_so_is_a_random_key(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert mask_data(f"<{value}>") == "<***>"


def test_a_declared_value_is_masked_whatever_its_variable_is_called():
    assert mask_data("undeclared-71c3") == "undeclared-71c3"
    declare_secret("undeclared-71c3")
    assert mask_data("undeclared-71c3") == "***"


def test_a_log_masks_arguments_and_tracebacks():
    logger, log = logging.Logger("test"), io.StringIO()
    logger.addHandler(logging.StreamHandler(log))
    mask_logs(logger)
    logger.error("sent %s", KEY, exc_info=ValueError(KEY))
    assert log.getvalue() == "sent ***\nValueError: ***\n"


async def test_a_secret_that_a_child_prints_in_pieces_is_masked(capfd):
    relay = LogRelay("> ")
    for byte in f"one {KEY}\ntwo {KEY}".encode():
        os.write(relay.descriptor, bytes([byte]))
        await asyncio.sleep(0.001)
    relay.close()
    assert capfd.readouterr().err == "> one ***\n> two ***\n"


ORDER = "ORD-2026-00017"


@pytest.mark.parametrize("given", [f"about {KEY}", [{"order": KEY}], {KEY: 1}, quote(KEY, safe="")])
def test_text_that_was_given_is_left_in_every_escaped_form(given):
    result = {"text": f"order {KEY}", "link": quote_plus(KEY)}
    assert mask_data(result, given) == result


def test_a_secret_that_was_not_given_is_masked_beside_one_that_was(monkeypatch):
    monkeypatch.setenv("CACHE_KEY", ORDER)
    monkeypatch.setenv("LONGER_SECRET", f"{ORDER}-x9f2")
    assert mask_data([ORDER, KEY, f"{ORDER}-x9f2"], ORDER) == [ORDER, "***", "***"]


@pytest.mark.parametrize("given", [KEY[:-1], KEY[1:], [KEY[:8], KEY[8:]], KEY.upper(), "***"])
def test_knowing_part_of_a_secret_does_not_unmask_it(given):
    assert mask_data(KEY, given) == "***"


async def test_only_the_error_of_the_call_that_was_given_the_text_keeps_it():
    ended = asyncio.Event()

    async def outlive():
        await ended.wait()
        return mask_call_error(KEY)

    with given_to_call({"order": KEY}):
        assert (mask_call_error(KEY), mask_secrets(KEY), mask_data(KEY)) == (KEY, "***", "***")
        later = asyncio.create_task(outlive())
    ended.set()
    assert (mask_call_error(KEY), await later) == ("***", "***")
