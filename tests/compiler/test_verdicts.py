"""Whether a chain makes use of a person's verdict, and of an edit."""

import pytest

from chainwright.activities.branches import is_routed
from chainwright.activities.context import Done, TaskContext
from chainwright.activities.handlers import HANDLERS
from chainwright.activities.loaded_run import LoadedRun
from chainwright.compiler import templates
from chainwright.compiler.chain.approvals import why_edit_is_lost
from chainwright.compiler.chain.graph import TaskGraph
from chainwright.runtime.store.journal import RunState
from chainwright.schemas.values import Handle, Value
from support.compiling import branch, compiled, counter, task

PAY = task("pay", "tools")
BOTH = {"amount": "{{.input.amount}}", "to": "{{.input.to}}"}


def review(*branches, handler="approval", **fields):
    return task("review", handler, *branches, **fields)


def on(verdict, goto="end"):
    return branch("equals", verdict, goto)


class InMemory:
    """As much of a worker's services as it takes to render an `eval` over small values."""

    handlers = HANDLERS
    values = renderer = property(lambda self: self)

    async def load(self, handle):
        return Value(handle.type, handle.inline)

    async def save(self, value):
        return Handle(type=value.type, inline=value.data)

    async def data_text(self, source, variables, **options):
        return templates.render_data_text(source, variables, **options)


async def routed(verdict, *tasks, counters=None):
    plan = compiled(*tasks, PAY).require()
    ctx = TaskContext(InMemory(), None, LoadedRun(None, plan), plan.tasks[0], RunState(counters=counters or {}))
    return await is_routed(ctx, Done(Handle(type="json", inline={"total": 5, "status": "FAILED"}), verdict))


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
async def test_a_rejection_that_the_author_names_or_reads_is_routed(tasks):
    assert await routed("rejected", *tasks)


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
        [review(on("expired"), "pay", eval="{{.review_eval}}")],
        [review("b"), task("b", "noop", on("expired"), "pay", eval="{{.review_eval}}")],
        [review("b"), task("b", "noop", "c", prompt_template="{{.review_eval}}"), task("c", "tools", with_=BOTH)],
        [review("pay", print="{{.review_eval}}")],
        [review("pay", eval="{{.review_eval}}")],
        [review(branch("gt", "1", "pay"), "end", eval="{{.review.total}}")],
        [review("b"), task("b", "tools", "c"), task("c", prompt_template="{{.review_eval}}")],
        [review("b"), task("b", "tools", on("approved"), "end", eval="{{.review_eval}}")],
        [review("b"), task("b", "route", on("x", "c"), "pay"), task("c", prompt_template="{{.review_eval}}")],
    ],
)
async def test_any_other_rejection_is_not(tasks):
    assert not await routed("rejected", *tasks)


async def test_a_counter_does_not_let_a_rejection_through():
    asking = review(counter("review->review", "pay"), on("approved", "pay"), "review")

    assert await routed("rejected", asking)
    assert not await routed("rejected", asking, counters={"review->review": 3})


@pytest.mark.parametrize(("read", "expected"), [("{{.review.status}}", True), ("{{.review.outputs.x}}", False)])
async def test_a_simulations_verdict_can_be_read_in_its_output(read, expected):
    assert await routed("failed", review("b", handler="simulate"), task("b", prompt_template=read)) is expected


def lost(keys, *tasks):
    plan = compiled(*tasks).require()
    return why_edit_is_lost(TaskGraph(plan, HANDLERS), next(each for each in plan.tasks if each.id == "review"), keys)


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
        ([task("pay", "tools", with_={**BOTH, "approved": "{{.review}}"})], 'task "pay" reads .input.amount'),
        ([task("pay", "noop", branch("gt", "9"), "b", eval="{{.input.amount}}"), task("b", "tools")], '"pay" reads'),
        ([task("pay", "approval", approval={"question": "Pay {{.input.amount}}?"})], 'task "pay" reads'),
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


@pytest.mark.parametrize("first", [{}, {"with_": BOTH}, {"with_": "{{.input}}"}, {"input_var": "input"}])
def test_an_edited_value_is_traced_back_through_the_tasks_that_copied_it(first):
    later = task("pay", "tools", "tell", with_=BOTH), task("tell", prompt_template="Paid {{.review.amount}}")

    assert "reads .input.amount" in lost(["amount"], task("first", "noop", "review", **first), review("pay"), *later)


async def test_an_eval_of_a_simulations_status_must_tell_a_failure_from_a_success():
    def simulating(*branches):
        return review(*branches, handler="simulate", eval="{{.review.status}}")

    assert await routed("failed", simulating(on("COMPLETED", "pay"), "end"))
    assert not await routed("failed", simulating(on("BLOCKED"), "pay"))
