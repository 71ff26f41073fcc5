"""A new ask is announced to a webhook, whose signature an independent library verifies."""

import base64
import socket

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from support.builders import chain, gated, probe
from support.project import until

SECRET = "whsec_" + base64.b64encode(b"a key for this test alone").decode()


@pytest.fixture(autouse=True)
def _gate(project, monkeypatch):
    monkeypatch.setenv("CHAINWRIGHT_WEBHOOK_SECRET", SECRET)
    project.write("policy.json", gated())


async def test_a_new_ask_is_announced_signed_and_again_after_a_failure(project, receiver):
    project.configure(webhook_url=receiver.url)
    receiver.statuses.put(503)
    receiver.statuses.put(204)
    run = await project.start(chain(probe()), "confidential")
    ask = await project.ask(run)
    await until(lambda: len(receiver.posts) == 2, "two posts")

    body, headers = receiver.posts[1]
    event = Webhook(SECRET).verify(body, headers)
    assert event["type"] == "ask.opened"
    assert [event["data"][name] for name in ("id", "run_id", "tool", "digest")] == [ask.id, run, ask.tool, ask.digest]
    assert headers["webhook-id"] == receiver.posts[0][1]["webhook-id"]
    assert b"confidential" not in body
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"probe", b"other"), headers)
    history = b"".join(event.SerializeToString() for event in (await project.histories(run))[0].events)
    assert b"a-secret-path" not in history
    assert SECRET.encode() not in history


@pytest.mark.parametrize(
    ("secret", "keys"),
    [
        (SECRET.rstrip("="), [SECRET]),
        ("correct-horse-battery-staple-9", ["correct-horse-battery-staple-9", b"correct-horse-battery-staple-9"]),
    ],
)
async def test_the_library_verifies_whatever_secret_both_sides_are_given(project, receiver, monkeypatch, secret, keys):
    monkeypatch.setenv("CHAINWRIGHT_WEBHOOK_SECRET", secret)
    monkeypatch.setenv("http_proxy", project.model.origin)
    monkeypatch.setenv("no_proxy", "elsewhere.test")
    project.configure(webhook_url=receiver.url)
    receiver.statuses.put(204)
    await project.start(chain(probe()))
    await until(lambda: receiver.posts, "the post")

    assert all(Webhook(key).verify(*receiver.posts[0])["type"] == "ask.opened" for key in keys)


async def test_a_webhook_that_hangs_does_not_hold_the_run(project, receiver):
    project.configure(webhook_url=receiver.url)
    run = await project.start(chain(probe()))
    await until(lambda: receiver.posts, "the post")

    await project.client.answer((await project.ask(run)).id, "approve")

    assert (await project.result(run)).output == "done"
    assert receiver.statuses.empty()


async def test_a_webhook_that_is_down_is_logged_and_does_not_hold_the_run(project, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        project.configure(webhook_url=f"http://127.0.0.1:{closed.getsockname()[1]}/a-secret-path")
        run = await project.start(chain(probe()))
        await until(lambda: "cannot announce" in caplog.text, "the warning")

    assert (await project.client.status(run)).notice is None
    await project.client.answer((await project.ask(run)).id, "approve")
    assert (await project.result(run)).output == "done"
    assert "a-secret-path" not in caplog.text
