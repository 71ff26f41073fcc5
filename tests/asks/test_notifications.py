"""Notifications, reminders and escalation, with a real SMTP server and a real HTTP receiver."""

import asyncio
import json
import re
import socket
from datetime import UTC, datetime, timedelta

import pytest

from chainwright.activities.asks import notify
from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.compile import compile_definition
from chainwright.compiler.policy.compile import compile_policy
from chainwright.runtime.secrets import mask_data, mask_secrets
from chainwright.schemas.asks import AnswerSignal, AskRequest, OpenAsk, Vote, answer_problem
from chainwright.schemas.plan import ApprovalRules, Escalation
from chainwright.schemas.wait_contracts import WebhookInput
from support.builders import chain, gated, probe, task
from support.project import kill, until

NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)
SERVE = "https://runs.example.test"
HOSTILE = "<!channel> @everyone <@1> [a](http://b.test) <b>*c*</b> _d_ `e`\r\nBcc: f@example.test\u202e"


def opened(name="pay", **rules):
    gate = ApprovalRules(**rules)
    request = AskRequest(
        id="abc", kind="approval", task=name, tool=name, question="q", detail="d", digest="d", gate=gate
    )
    return OpenAsk(request=request, opened_at=NOON)


async def reaches(project, run, condition, what):
    """Return the run's latest ask once the condition holds for it."""

    async def reached():
        asks = (await project.client.status(run)).approvals
        return asks and condition(asks[-1]) and asks[-1]

    return await until(reached, what)


async def deliveries_ended(project, run):
    async def ended():
        description = await (await project.temporal()).get_workflow_handle(run).describe()
        return not description.raw_description.pending_activities

    await until(ended, "the deliveries")


async def before_its_timer(project, set_up):
    """Return an ask and the time of its timer, once `set_up(seconds)` has opened the ask and ended before that time.

    Nothing can hold a Temporal timer back, so a machine that was too slow starts again with a later one.
    """
    for seconds in (4, 16, 48):
        ask = await set_up(seconds)
        if datetime.now(UTC) < (due := ask.opened_at + timedelta(seconds=seconds)):
            return ask, due
        await (await project.temporal()).get_workflow_handle(ask.run_id).terminate()
    return pytest.fail("the set-up never ended before the ask's timer")


@pytest.mark.long
async def test_the_notice_the_reminder_and_the_escalation_arrive_across_a_kill(project, receiver, mailbox):
    project.configure(webhook_url=receiver.url, serve_url=SERVE, history_events=20)
    environment = {
        "CHAINWRIGHT_WEBHOOK_SECRET": "correct-horse-battery-staple-9",
        "CHAINWRIGHT_NOTIFY": receiver.url.replace("http", "json"),
        **{f"CHAINWRIGHT_NOTIFY_{name.upper()}": mailbox.address(name) for name in ("ana", "bo", "dana_roy")},
    }
    for _ in range(50):
        receiver.statuses.put(200)

    async def vote_and_kill(seconds):
        timers = {"remind": [f"{seconds}s"], "escalate": {"after": f"{seconds + 2}s", "add": ["Dana Roy"]}}
        project.write("policy.json", gated(approvers=["Ana", "Bo"], quorum=2, **timers))
        worker = await project.spawn(**environment)
        mailbox.mails.clear()
        receiver.posts.clear()
        ask = await project.ask(run := await project.start(chain(probe(), id="refund"), "confidential"))
        await project.signal(run, {"ask": ask.id, "action": "approve", "by": "Ana"})
        await reaches(project, run, lambda each: each.answers, "the vote")
        await until(lambda: len(mailbox.mails) >= 2 and len(receiver.posts) >= 2, "the notices")
        await deliveries_ended(project, run)
        kill(worker)
        return ask

    def has_all():
        escalated = [mail for _, mail in mailbox.mails if mail["subject"].startswith("Escalated")]
        return len(escalated) >= 2 and len(mailbox.to("bo")) >= 3 and len(receiver.posts) >= 6

    ask, _ = await before_its_timer(project, vote_and_kill)
    run = ask.run_id
    await project.spawn(**environment)
    await until(has_all, "the reminder and the escalation")

    receipt = await project.client.answer(ask.id, "approve", by="dana roy")
    record = await project.result(run)
    assert (receipt.state, record.status, len(project.calls)) == ("applied", "COMPLETED", 1)
    assert [(each.id, [answer.by for answer in each.answers]) for each in record.approvals] == [
        (ask.id, ["Ana", "dana roy"])
    ]
    notice, reminder, escalation = (
        f"{each}Waiting for approval in refund" for each in ("", "Reminder: ", "Escalated: ")
    )
    subjects = {name: sorted(mail["subject"] for mail in mailbox.to(name)) for name in ("ana", "bo", "dana_roy")}
    assert subjects["ana"] == [notice]
    assert subjects["bo"] == [escalation, reminder, notice]
    # If the second worker started after both times, the reminder reaches Dana too.
    assert subjects["dana_roy"] in ([escalation], [escalation, reminder])
    link, posts = f"{SERVE}/inbox/asks/{ask.id}", [json.loads(body) for body, _ in receiver.posts]
    assert all(link in mail.get_content() for _, mail in mailbox.mails)
    assert sorted(each["title"] for each in posts if link in each.get("message", "")) == [escalation, reminder, notice]
    events = {each["type"]: each["data"] for each in posts if "data" in each}
    assert {kind: data["url"] for kind, data in events.items()} == dict.fromkeys(
        ("ask.opened", "ask.reminded", "ask.escalated"), link
    )
    assert events["ask.reminded"]["approved_by"] == ["Ana"]
    assert events["ask.escalated"]["approvers"] == ["Ana", "Bo", "Dana Roy"]
    assert len({headers["webhook-id"] for _, headers in receiver.posts if "webhook-id" in headers}) == 3
    assert "confidential" not in f"{posts}{[str(mail) for _, mail in mailbox.mails]}"
    histories = await project.histories(run)
    assert len(histories) > 1
    assert not any(
        re.search(b"a-secret-path|mailto", event.SerializeToString()) for h in histories for event in h.events
    )


@pytest.mark.long
async def test_a_failed_notification_is_shown_repeats_no_other_and_clears(
    project, receiver, mailbox, monkeypatch, caplog
):
    monkeypatch.setenv("CHAINWRIGHT_NOTIFY", f"{receiver.url.replace('http', 'json')} {mailbox.address('team')}")
    receiver.statuses.put(500)
    run = await project.start(chain(task("which", "ask")))

    ask = await reaches(project, run, lambda each: each.undelivered, "the failure")
    assert re.fullmatch("opened: address 1 of CHAINWRIGHT_NOTIFY: .*500.*", ask.undelivered)
    # Each try that has timed out meanwhile takes one too.
    for _ in range(10):
        receiver.statuses.put(200)
    await reaches(project, run, lambda each: not each.undelivered, "the delivery")
    assert len(mailbox.mails) == 1
    assert "cannot announce" in caplog.text
    assert "a-secret-path" not in caplog.text


@pytest.mark.long
async def test_a_mail_server_that_hangs_does_not_hold_the_run(project, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("CHAINWRIGHT_NOTIFY", f"mailto://127.0.0.1:{silent.getsockname()[1]}?from=a@example.test")
        run = await project.start(chain(task("which", "ask")))
        silent.setblocking(False)
        connection, _ = await asyncio.get_running_loop().sock_accept(silent)
        with connection:
            await project.client.answer((await project.ask(run)).id, "answer", value="blue")
            assert (await project.result(run)).output == "blue"


async def test_an_added_person_may_edit_and_is_reported_if_there_is_no_address(project):
    escalate = {"after": "1ms", "add": ["Dana"]}
    project.write("policy.json", gated(approvers=["Ana", "Bo"], quorum=2, escalate=escalate))
    run = await project.start(chain(probe()), {"amount": 4800})
    ask = await reaches(project, run, lambda each: each.undelivered, "the escalation")
    assert (ask.approvers, ask.escalated_to) == (("Ana", "Bo", "Dana"), ("Dana",))
    assert ask.undelivered == "escalated: the worker has no address in CHAINWRIGHT_NOTIFY_DANA or CHAINWRIGHT_NOTIFY"

    again = (await project.client.answer(ask.id, "approve", by="Dana", value={"amount": 480})).ask
    assert [answer.by for answer in again.answers] == ["Dana"]
    await project.client.answer(again.id, "approve", by="Bo")
    assert ((await project.result(run)).status, project.calls[0]["input"]) == ("COMPLETED", {"amount": 480})


@pytest.mark.long
async def test_with_no_worker_an_added_persons_answer_counts_by_when_it_was_sent(project):
    async def kill_and_reject(seconds):
        rules = {"approvers": ["Ana"], "escalate": {"after": f"{seconds}s", "add": ["Dana"]}}
        worker = await project.spawn()
        ask = await project.ask(await project.start(chain(task("sign", "approval", approval=rules))))
        kill(worker)
        await project.signal(ask.run_id, {"ask": ask.id, "action": "reject", "by": "Dana"})
        return ask

    ask, due = await before_its_timer(project, kill_and_reject)
    await until(lambda: datetime.now(UTC) > due, "the escalation's time")
    assert (await project.client.answer(ask.id, "approve", by="Dana")).state == "queued"

    await project.work()
    record = await project.result(ask.run_id)
    assert (record.status, record.refusals) == ("COMPLETED", ("Dana is not one of this ask's approvers",))


def test_an_escalation_adds_people_at_its_time_and_never_shuts_anyone_out():
    escalate, later = Escalation(after=60, add=("Dana",)), NOON + timedelta(seconds=60)
    named, open_to_all = opened(approvers=("Ana",), escalate=escalate), opened(escalate=escalate)

    def may(ask, by, at):
        return answer_problem([ask], AnswerSignal(ask="abc", action="approve", by=by), at=at) is None

    assert [may(named, "Dana", NOON), may(named, "Dana", later), may(named, "Ana", later)] == [False, True, True]
    assert may(open_to_all, "Eve", later)
    assert open_to_all.as_of(later).events_to_announce == ["opened", "escalated"]


@pytest.mark.long
async def test_no_name_becomes_markup_a_mention_or_a_header(mailbox):
    ask = opened(HOSTILE, approvers=(HOSTILE,)).replace(votes=(Vote(action="approve", by=HOSTILE, at=NOON),))
    title, body = notify.message(HOSTILE, WebhookInput(chain=HOSTILE, ask=ask), None)
    await notify.send(notify.Address("test", mailbox.address("ana")), title, body)

    (mail,) = mailbox.to("ana")
    assert (mail["subject"], mail["bcc"], mail.get_content_type()) == (title, None, "text/plain")
    lines = mail.get_content().splitlines()
    assert [line.partition(": ")[0] for line in lines] == [
        "Task",
        "Tool",
        "Run",
        "Approvers",
        "Approved by",
        "Read and answer it",
    ]
    assert not re.search(r"[]<>@[*`/\u202e]|\b_", title + body)


def test_addresses_are_masked_as_secrets(monkeypatch):
    first, second = "slack://T1/B2/abcdefgh12345678", "ntfy://a-private-topic"
    monkeypatch.setenv("CHAINWRIGHT_NOTIFY_ANA", f"{first} {second}")

    assert (mask_secrets(f"at {first}"), mask_data({"env": second})) == ("at ***", {"env": "***"})


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"remind": ["soon"]}, 'such as "90m" or "1d", not "soon"'),
        ({"remind": "1d"}, "put it in [ ]"),
        ({"remind": ["0s"]}, "must be above zero"),
        ({"remind": ["8d"]}, "when the ask has expired"),
        ({"remind": [f"{hours}h" for hours in range(1, 12)]}, "up to 10 times"),
        ({"escalate": {"add": ["Dana"]}}, "must be a time since the ask opened"),
        ({"escalate": {"after": "1d"}}, "must list 1 to 100 names"),
        ({"escalate": {"after": "1d", "add": [" "]}}, "must be a name"),
        ({"escalate": {"after": "1d", "add": ["{{.boss}}"]}}, "is not a template"),
        ({"approvers": ["Ana"], "escalate": {"after": "1d", "add": ["ANA"]}}, "who is named already"),
    ],
)
def test_a_mistake_is_an_error_in_a_task_and_in_a_policy(tmp_path, fields, problem):
    (tmp_path / "chain.json").write_text(json.dumps(chain(task("sign", "approval", approval=fields))))
    (tmp_path / "policy.json").write_text(json.dumps(gated(**fields)))

    for compiled in (compile_definition(tmp_path / "chain.json", HANDLERS), compile_policy(tmp_path / "policy.json")):
        assert [problem in each.message for each in compiled.findings if each.severity == "error"] == [True]
