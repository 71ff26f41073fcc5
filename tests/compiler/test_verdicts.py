"""Whether a chain makes use of a person's verdict, and of an edit."""

from types import SimpleNamespace

import pytest

from chainwright.activities.steps.refusals import is_routed
from chainwright.compiler.verdicts import why_edit_is_lost
from support.chains import branch, compiled, counter, task

PAY = task("pay", "tools")
BOTH = {"amount": "{{.input.amount}}", "to": "{{.input.to}}"}


def review(*branches, handler="approval", **fields):
    return task("review", handler, *branches, **fields)


def on(verdict, goto="end"):
    return branch("equals", verdict, goto)


def routed(verdict, *tasks, counters=None):
    plan = compiled(*tasks, PAY).require()
    state = SimpleNamespace(counters=counters or {})
    return is_routed(SimpleNamespace(task=plan.tasks[0], pinned=SimpleNamespace(plan=plan), state=state), verdict)


@pytest.mark.parametrize(
    "tasks",
    [
        [review(on("approved", "pay"), "end")],
        [review(on("rejected"), "pay")],
        [review(on("rejected", "pay"), on("approved", "pay"))],
        [review(on("rejected"))],
        [review(on("APPROVED", "pay"), "end", eval="{{.review_eval | upper}}")],
        [review("b"), task("b", "noop", on("approved", "pay"), "end", eval="{{.review_eval}}")],
        [review("b"), task("b", "tools", with_={"verdict": "{{.review_eval}}"})],
        [review("b"), task("b", "noop", "c"), task("c", prompt_template='{{index . "review_eval"}} {{var:x}}')],
    ],
)
def test_a_rejection_that_the_author_names_or_reads_is_routed(tasks):
    assert routed("rejected", *tasks)


@pytest.mark.parametrize(
    "tasks",
    [
        [review()],
        [review("end")],
        [review("pay")],
        [review(on("approved", "pay"))],
        [review(on("approved"), "end")],
        [review(on("expired"), "pay")],
        [review(branch("ends_with", "ed", "pay"), "end")],
        [review("pay", print="{{.review_eval}}")],
        [review("pay", eval="{{.review_eval}}")],
        [review(branch("gt", "1", "pay"), "end", eval="{{.review.total}}")],
        [review("b"), task("b", "tools", "c"), task("c", prompt_template="{{.review_eval}}")],
        [review("b"), task("b", "tools", on("approved"), "end", eval="{{.review_eval}}")],
        [review("b"), task("b", "route", on("x", "c"), "pay"), task("c", prompt_template="{{.review_eval}}")],
    ],
)
def test_any_other_rejection_is_not(tasks):
    assert not routed("rejected", *tasks)


def test_a_counter_does_not_let_a_rejection_through():
    asking = review(counter("review->review", "pay"), on("approved", "pay"), "review")

    assert routed("rejected", asking)
    assert not routed("rejected", asking, counters={"review->review": 3})


@pytest.mark.parametrize(("read", "expected"), [("{{.review.status}}", True), ("{{.review.outputs.x}}", False)])
def test_a_simulations_verdict_can_be_read_in_its_output(read, expected):
    assert routed("failed", review("b", handler="simulate"), task("b", prompt_template=read)) is expected


def lost(keys, *tasks):
    plan = compiled(*tasks).require()
    return why_edit_is_lost(plan, next(each for each in plan.tasks if each.id == "review"), keys)


@pytest.mark.parametrize(
    "later",
    [
        [PAY],
        [task("pay")],
        [task("pay", "tools", input_var="review")],
        [task("pay", "tools", with_={"amount": "{{.review.amount}}", "to": "{{.input.to}}"})],
        [task("pay", "tools", with_={"amount": "{{.previous_output.amount}}"})],
        [task("pay", "tools", with_='{{index .review "amount"}}')],
        [task("pay", "noop", "b"), task("b", "tools", with_="{{.pay.amount}}")],
        [task("pay", "tools", "b", with_="{{.input.to}}"), task("b", "tools", input_var="review")],
        [task("pay", "tools", "b"), task("b", prompt_template="It was {{.input.amount}} at first.")],
        [task("pay", "tools", with_={"was": "{{.input.amount}}", "is": "{{.review.amount}}"})],
    ],
)
def test_an_edit_that_reaches_its_use_is_accepted(later):
    assert lost(["amount"], review(on("approved", "pay"), "end", with_=BOTH), *later) is None


@pytest.mark.parametrize(
    ("later", "why"),
    [
        ([task("pay", "tools", with_=BOTH)], 'task "pay" reads .input.amount'),
        ([task("pay", "tools", input_var="input")], 'task "pay" reads .input.amount'),
        ([task("pay", "tools", with_={**BOTH, "to": "{{.review.to}}"})], 'task "pay" reads .input.amount'),
        ([task("pay", "noop", "b"), task("b", "tools", with_=BOTH)], 'task "b" reads .input.amount'),
        ([task("pay", "tools", "b"), task("b", "tools", with_=BOTH)], 'task "b" reads .input.amount'),
        ([task("pay", "tools", "b", with_=BOTH), task("b", input_var="review")], 'task "pay" reads .input.amount'),
        ([task("pay", "tools", with_={"amount": 4800})], 'no later task reads the edited "amount"'),
    ],
)
def test_an_edit_that_would_be_passed_over_is_refused_with_the_reason(later, why):
    assert why in lost(["amount"], review(on("approved", "pay"), "end", with_=BOTH), *later)


def test_an_edited_draft_is_lost_if_the_draft_itself_is_sent():
    reply = "{{(last .draft.Messages).Content}}"
    first = task("draft", "chat_completion", "review"), review(on("approved", "send"), "draft", with_=reply)

    assert lost(None, *first, task("send", "tools")) is None
    assert 'task "send" reads .draft.Messages' in lost(None, *first, task("send", "tools", with_=reply))


def test_an_approval_with_no_template_is_about_the_output_before_it():
    first = task("order", "tools", "review"), review("pay")

    assert "reads .order.total" in lost(["total"], *first, task("pay", "tools", with_="{{.order.total}}"))
