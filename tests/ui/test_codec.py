"""The embedded server's web UI in a real browser: its owner reads and uses it, and other pages get nothing."""

import json
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from support.builders import chain, chat, gated, probe
from support.embedded import embedded_project
from support.web_ui import details_say, open_run, paste, send_answer

# It tries each request in a way that lets it read the response, and in one that needs no permission.
FOREIGN_SCRIPT = """async requests => {
    const read = [], unreached = [];
    for (const [url, body] of requests) {
        const request = body ? {method: "POST", body: JSON.stringify(body)} : {};
        await fetch(url, {...request, mode: "no-cors"}).catch(() => unreached.push(url));
        const headers = {"Content-Type": "application/json"};
        const response = await fetch(url, {...request, headers}).catch(() => null);
        if (response?.ok) read.push(url);
    }
    return {read, unreached};
}"""


def long_text(word):
    return f"{word}-start {'filler ' * 200}{word}-end"


@pytest.fixture
async def site(tmp_path):
    async with embedded_project(tmp_path / "project") as project:
        yield project


async def test_the_owner_reads_long_values_as_text(site, tab):
    site.model.respond = lambda _: {"content": long_text("reply")}
    tasks = chat(prompt_template=long_text("prompt"), goto="note"), probe("note", args={"give": long_text("result")})
    run = await site.client.start(chain(*tasks), long_text("input"))
    assert (await site.result(run)).output == long_text("result")
    assert len(site.embedded.status().pages_pids) == 1

    await open_run(tab, site, run, "Event History")
    for word in ("input", "result"):
        await expect(tab.get_by_text(f"{word}-start").first).to_be_visible()
    await tab.get_by_text("call_model").first.click()
    for word in ("prompt", "reply"):
        await expect(tab.get_by_text(f"{word}-start").first).to_be_visible()


async def test_the_owner_starts_answers_and_cancels_with_the_forms(site, tab):
    site.write("policy.json", gated())
    site.write("workflows/refund.json", chain(probe("pay", goto="again"), probe("again")))
    await site.run(chain(probe(tool="read")))

    await tab.goto(f"{site.embedded.status().endpoint.ui_url}/namespaces/default/workflows/start-workflow")
    for field, text in {"Workflow ID": "typed", "Task Queue": site.queue, "Workflow Type": "ChainWorkflow"}.items():
        await tab.get_by_role("textbox", name=field).fill(text)
    await paste(tab, tab.locator("main"), json.dumps({"chain": "refund", "input": "order-1042"}))
    await tab.get_by_role("button", name="Start Workflow").click()
    await open_run(tab, site, "typed", "User Metadata")
    ask = await site.ask("typed")
    await details_say(tab, ask.id)

    await send_answer(tab, json.dumps({"ask": ask.id, "action": "approve", "by": "Ana"}))
    await site.ask("typed", after=ask)
    assert site.calls[-1]["input"] == "order-1042"

    await tab.get_by_role("button", name="Request Cancellation").click()
    await tab.locator("dialog[open]").get_by_role("button", name="Confirm").click()
    assert (await site.result("typed")).status == "CANCELLED"
    stored = b"".join(event.SerializeToString() for each in await site.histories("typed") for event in each.events)
    assert [text for text in (b"order-1042", ask.id.encode()) if text in stored] == []


async def test_a_page_from_another_origin_reads_nothing_starts_nothing_and_answers_nothing(site, tab):
    site.write("policy.json", gated())
    site.write("workflows/refund.json", chain(probe()))
    ask = await site.ask(run := await site.start("refund"))
    endpoint, answer = site.embedded.status().endpoint, {"ask": ask.id, "action": "approve"}
    ui_port, pages_port = (urlsplit(url).port for url in (endpoint.ui_url, endpoint.pages_url))

    def requests(host):
        pages, ui = f"http://{host}:{pages_port}", f"http://{host}:{ui_port}/api/v1/namespaces/default/workflows"
        start = {"workflowType": {"name": "ChainWorkflow"}, "taskQueue": {"name": site.queue}}
        return [
            *([f"{pages}/{path}", {"payloads": []}] for path in ("decode", "encode")),
            *([url, None] for url in (f"{pages}/runs", f"{pages}/asks", f"{pages}/inbox", ui)),
            [f"{pages}/runs", {"workflow": "refund"}],
            [f"{pages}/asks/{ask.id}/answers", {"action": "approve"}],
            [f"{ui}/foreign", start],
            [f"{ui}/{run}/signal/answer", {"input": [answer]}],
        ]

    await tab.goto(endpoint.ui_url + "/favicon.ico")
    assert len((await tab.evaluate(FOREIGN_SCRIPT, requests("127.0.0.1")[:2]))["read"]) == 2
    # The last two pages have pointed their own name at this machine.
    pages = {site.model.origin: "127.0.0.1"} | {
        f"http://rebound.test:{port}": "rebound.test" for port in (ui_port, pages_port)
    }
    for origin, host in pages.items():
        await tab.goto(f"{origin}/foreign")
        found = await tab.evaluate(FOREIGN_SCRIPT, requests(host))
        # The inbox has the browser withhold even an unreadable response, which looks like no response.
        assert (found["read"], [url for url in found["unreached"] if not url.endswith("/inbox")]) == ([], [])

    record = await site.client.status(run)
    assert (record.status, record.refusals, site.calls) == ("WAITING_APPROVAL", (), [])
    assert [each.id for each in await site.client.runs()] == [run]
