import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from support.builders import calls, said
from support.command import Command
from support.evaluations import evaluate, outcomes

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
# The battery's two studies compute for real, which takes many times longer beside other tests than alone.
STUDY_SECONDS = 400


@pytest.fixture
async def examples(project):
    copy(EXAMPLES, project)
    await project.work()
    return project


def copy(example, project):
    ours = shutil.ignore_patterns("chainwright.toml", ".chainwright", "__pycache__", "*.db")
    shutil.copytree(example, project.root, ignore=ours, dirs_exist_ok=True)


async def test_the_examples_are_strictly_valid():
    assert "0 errors, 0 warnings" in (await Command(EXAMPLES)("validate", "--strict")).err


@pytest.mark.timeout(STUDY_SECONDS + 100)
@pytest.mark.parametrize("name", ["invoice", "refunds", "digest", "librarian", "battery", "chat"])
async def test_a_project_is_strictly_valid_and_its_tests_pass_and_take_every_branch(name):
    cli = Command(EXAMPLES / name, seconds=STUDY_SECONDS + 60)

    assert "0 errors, 0 warnings" in (await cli("validate", "--strict")).err
    tested = await cli("test", "--json", "--timeout", STUDY_SECONDS)
    assert {len(chain["untaken"]) for chain in tested.json["coverage"]} == {0}


async def test_an_invoice_is_paid_once_two_have_approved_and_unbooked_if_the_bank_refuses(project):
    copy(EXAMPLES / "invoice", project)
    project.model.respond = lambda request: {
        "content": '{"value": false}' if "suspicious" in said(request) else said(request).partition(": ")[2]
    }

    def start(number, total):
        return project.start("invoice", {"text": json.dumps({"number": number, "vendor": "Globex", "total": total})})

    ask = await project.ask(run := await start("A", 1250.5))
    for name in ("ana", "cy"):
        await project.client.answer(ask.id, "approve", by=name)
    await project.client.send_event("bank.result", {"status": "settled"}, key="payment-1")
    paid = await project.result(run)
    duplicate = await project.result(await start("A", 1250.5))
    await project.client.send_event("bank.result", {"status": "returned"}, key="payment-2")
    bounced = await project.result(await start("B", 80))

    assert (ask.question, paid.output) == ("Pay 1250.5 to Globex?", {"status": "settled"}), paid.error
    assert " ".join(step.task for step in paid.steps) == "read checks refuse signoff book pay bank bounced"
    assert "Invoice A failed its checks." in duplicate.error
    assert "The bank refused the payment." in bounced.error
    with closing(sqlite3.connect(project.root / "erp.db")) as erp:
        assert erp.execute("SELECT number, cents FROM entries").fetchall() == [("A", 125050)]
        assert erp.execute("SELECT number FROM payments ORDER BY rowid").fetchall() == [("A",), ("B",)]


async def test_a_ticket_is_refunded_once_it_is_approved_and_never_twice(project):
    copy(EXAMPLES / "refunds", project)
    project.model.respond = lambda _: {"content": '{"kind": "refund", "order_id": 1002}'}
    ticket = {"from": "customer@example.com", "text": "Order 1002 leaks."}
    run = await project.start("ticket", ticket)
    await project.client.answer((await project.ask(run)).id, "approve")

    assert "refunded 420.00 for your espresso machine" in (await project.result(run)).output["reply"]
    assert (await project.run("ticket", ticket)).output["action"] == "handed_over"
    assert "has no order" in (await project.run("ticket", ticket | {"from": "other@example.com"})).steps[-2].error


async def test_the_refund_cases_tell_a_good_model_from_one_that_always_refunds(project):
    copy(EXAMPLES / "refunds", project)
    await project.work()
    right = {"last": ("refund", None), "1002": ("refund", 1002), "Firefox": ("bug", None), "1001": ("other", 1001)}

    def respond(request):
        kind, order = next(answer for word, answer in right.items() if word in request.body["messages"][-1]["content"])
        return {
            "content": json.dumps({"kind": kind if request.body["model"] == "good" else "refund", "order_id": order})
        }

    project.model.respond = respond
    report = await evaluate(
        Command(project.root), "ticket", "--model", "scripted/good", "--model", "scripted/bad", code=1
    )

    assert (outcomes(report), outcomes(report, 1)) == (["passed"] * 4, ["passed", "passed", "failed", "blocked"])


async def test_the_digest_reads_every_part_of_every_document_however_it_was_saved(project):
    copy(EXAMPLES / "digest", project)
    project.write("pile/long.md", f"start {'x' * 9_000}\n\nend {'y' * 9_000}")
    (project.root / "pile" / "wide.TXT").write_text("größe\r\n", "utf-16")
    project.model.respond = lambda request: {
        "content": json.dumps({"facts": said(request).split()[:1]})
        if "response_format" in request.body
        else said(request)
    }

    record = await project.run("digest", "pile")

    assert record.output.split() == ["pile/long.md:", "start", "pile/long.md:", "end", "pile/wide.TXT:", "größe"]


async def test_the_librarian_reads_unasked_and_writes_with_approval(project, monkeypatch):
    copy(EXAMPLES / "librarian", project)
    monkeypatch.setenv("PYTHON", sys.executable)
    project.model.script(
        calls({"words": "backups kept"}, tool="notes.search"), calls({"name": "../x"}, tool="notes.read")
    )
    project.model.script(calls({"name": "office", "text": "Six."}, tool="notes.add"), {"content": "Done."})
    run = await project.start("librarian")
    ask = await project.ask(run)
    await project.client.answer(ask.id, "approve")

    assert (ask.tool, (await project.result(run)).output) == ("notes.add", "Done.")
    assert said(project.model.requests[1]).startswith("backups: Backups are kept for 35 days")
    assert "only letters, digits and dashes" in said(project.model.requests[2])
    assert (project.root / "notes" / "office.md").read_text() == "Six."


async def test_the_link_check_finds_the_broken_links_of_every_page(examples):
    examples.write("site/a.md", "# One `two`!\n[ok](b%20c.md#é) [gone](gone.md) [web](https://x.test) `[code](no.md)`")
    examples.write("site/b c.md", "# É\n[ok](a.md#one-two) [self](#é) [renamed](a.md#old)")
    examples.write("site/sub/c.md", "![ok](../a.md)")

    record = await examples.run("check-links", "site")

    assert record.output.splitlines() == [
        "Pages: 3. Local links: 6. Broken: 2.",
        "site/a.md: gone.md (no such file)",
        "site/b c.md: a.md#old (no such heading)",
    ]


async def test_the_link_check_stops_at_its_counter_and_says_what_is_left(examples):
    definition = examples.root / "workflows" / "check-links.yaml"
    definition.write_text(definition.read_text().replace("500", "2"))
    for name in "abcde":
        examples.write(f"site/{name}.md", "")

    record = await examples.run("check-links", "site")

    assert record.output.splitlines() == ["Pages: 2. Local links: 0. Broken: 0.", "Pages not checked: 3."]


async def test_the_link_check_fails_where_there_are_no_pages(examples):
    assert "no Markdown files in tools" in (await examples.run("check-links", "tools")).error


async def test_the_starter_script_prints_the_result(examples):
    examples.write("site/a.md", "[self](a.md)")

    ran = await Command(examples.root / "site", [sys.executable, examples.root / "start_run.py"])(".")

    assert ran.out == "Pages: 1. Local links: 1. Broken: 0.\n"


@pytest.mark.parametrize(("label", "instruction"), [("billing", "billing tickets"), ("bug", "bug reports")])
async def test_triage_drafts_a_reply_to_suit_the_label(examples, label, instruction):
    examples.model.script({"content": json.dumps({"value": label})}, {"content": "Sorry about that."})

    record = await examples.run("triage", "Help!", vars={"shop": "Acme"})

    assert record.output == "Sorry about that."
    system, user = examples.model.requests[1].body["messages"]
    assert f"{instruction} for Acme" in system["content"]
    assert user["content"] == "Help!"


async def test_triage_leaves_an_unclear_ticket_to_a_person(examples):
    examples.model.script({"content": '{"value": "other"}'})

    assert (await examples.run("triage", "Hm.")).output == "For a person to answer: Hm."


async def test_the_scaffold_s_assistant_uses_its_tool(project):
    copy(ROOT / "starter" / "scaffold", project)
    project.model.script(calls({"text": "to be or not"}, tool="words.count"), {"content": "Four."})

    record = await project.run("assistant", "How many words?")

    assert record.output == "Four."
    assert '"words":4' in project.model.requests[1].body["messages"][-1]["content"].replace(" ", "")


async def test_the_wing_study_takes_the_least_power_among_the_model_s_wings_that_stall_slowly_enough(examples):
    wings = [{"wing_area_m2": area, "aspect_ratio": 8} for area in (16, 24, 30, 99)]
    examples.model.respond = lambda _: {"content": json.dumps({"value": wings})}

    record = await examples.run("size-wing", {"mass_kg": 1100})

    assert record.output["best"]["inputs"] == wings[1]
    assert "must be a number from 10 to 40" in said(examples.model.requests[1])


@pytest.mark.timeout(STUDY_SECONDS + 100)
async def test_the_battery_is_calibrated_and_its_cheapest_cooling_is_signed_off(project):
    copy(EXAMPLES / "battery", project)
    run = await project.start("design", json.loads((project.root / "bench.json").read_text()))
    ask = await project.ask(run, seconds=STUDY_SECONDS)
    await project.client.answer(ask.id, "approve")

    design = (await project.result(run)).output

    # The bench test was computed with these values. With them, the cheapest cooling costs 6.33.
    for name, truth in (("resistance_ohm", 0.018), ("still_air_w_k", 0.62)):
        assert abs(design["calibration"][name]["value"] - truth) < 3 * design["calibration"][name]["standard_error"]
    assert (design["peak_c"] <= 40, design["cost"] < 6.33 * 1.05) == (True, True)


async def test_the_demo_survives_its_killed_worker(tmp_path):
    folder = shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns(".chainwright"))
    try:
        ran = await Command(folder, [sys.executable, folder / "demo.py"])()
    finally:
        await Command(folder)("down")

    assert "kill -9" in ran.out
    assert "Calls made again: 0.\n\nSigned off: 20.072951 °C after 100 s." in ran.out
