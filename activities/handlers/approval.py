"""`approval` and `ask` wait for a person. Each runs twice: to create its ask, and with the answer."""

from typing import Any

from pydantic import ConfigDict, Field

from ...compiler.durations import parse_duration
from ...compiler.findings import format_path, quoted, shortened
from ...compiler.go_json import to_json
from ...compiler.handlers import UNKNOWN, ConfigChecker, TaskFields
from ...compiler.json_schema import find_schema_error
from ...compiler.reminders import with_reminders
from ...compiler.source.positions import DataPath
from ...compiler.templates import TemplateError
from ...compiler.verbs import Expansion, Verb
from ...schemas import limits
from ...schemas.asks import AskDetail
from ...schemas.base import Section
from ...schemas.contracts import WaitForAnswer
from ...schemas.formats.policy import REMIND, WrittenEscalation
from ...schemas.formats.short_task import CanBeDenied, CanExpire, TakesInput
from ...schemas.plan import ApprovalRules, Question
from ...schemas.text import approver_key
from ...schemas.values import Message, Value, timestamp
from ..asks.create import create_ask, who_and_why, why_refused
from ..context import Done, StepContext
from ..errors import FatalError, StopError
from .base import Handler

_EXPIRES = 'How long the question stays open, such as "90m" or "1d12h", or `never`. Seven days unless given.'
_ESCALATE = "Who is also asked if the question stays open, and when."
_MOST_DAYS = 3650


class Approval(Section):
    """What an `approval` task asks, and of whom. Not in contenox."""

    # A misspelt key that was ignored could let anyone approve.
    model_config = ConfigDict(extra="forbid")

    question: str = Field("", description="A data template, shown with the task's input.")
    approvers: tuple[str, ...] = Field(
        (), description="Who may answer. Without any, anyone.", json_schema_extra={"maxItems": limits.APPROVERS}
    )
    quorum: int = Field(
        1,
        description="How many people must approve; one unless given.",
        json_schema_extra={"minimum": 1, "maximum": limits.QUORUM},
    )
    authenticated: bool = Field(False, description="Count only verdicts that came through the HTTP API.")
    editable: bool = Field(True, description="Whether an approver may change the task's input; true unless given.")
    expires: str = Field("", description=_EXPIRES)
    remind: tuple[str, ...] = Field((), description=REMIND)
    escalate: WrittenEscalation | None = Field(None, description=_ESCALATE)


class AskSection(Section):
    """What an `ask` task asks. Not in contenox."""

    question: str = Field("", description="A data template. Without it, the conversation's last reply or the text.")
    expires: str = Field("", description=_EXPIRES)
    remind: tuple[str, ...] = Field((), description=REMIND)
    escalate: WrittenEscalation | None = Field(None, description=_ESCALATE)
    schema_: Any = Field(
        None,
        alias="schema",
        description="A JSON Schema that the answer must fit. Each `$ref` must point inside it.",
        json_schema_extra={"type": "object"},
    )


class ApprovalTask(TakesInput, CanBeDenied, CanExpire):
    """Waits for people to approve its input."""

    approval: Approval | str = Field("", description="Waits for approval of the task's input: a question, or a block.")


class AskTask(TakesInput, CanExpire):
    """Waits for a person's answer."""

    ask: AskSection | str = Field("", description="Waits for an answer, which is the output: a question, or a block.")


async def approval(ctx: StepContext) -> Done | WaitForAnswer:
    answer, question = ctx.step.approval, ctx.task.question
    subject = (answer and answer.value) or ctx.step.input
    if answer is None or answer.outcome == "edited":
        # The author's question is rendered from the variables, which do not have the edit, so it is not shown again.
        text = f"This was edited{who_and_why(answer)}\nApprove it as it is now?" if answer else await _question(ctx)
        detail = AskDetail(question=text or "Approve this?", arguments=subject)
        return await create_ask(ctx, "approval", question.gate, detail, takes_value=question.editable)
    if answer.outcome == "approved":
        return Done(subject, "approved")
    return Done(ctx.step.input, answer.outcome, unless_routed=StopError(why_refused(answer), "blocked"))


async def ask(ctx: StepContext) -> Done | WaitForAnswer:
    answer, given = ctx.step.approval, await ctx.input()
    if answer is None:
        text = await _question(ctx) or _last_reply(given)
        detail = AskDetail(
            question=text or "What is your answer?",
            arguments=None if text else ctx.step.input,
            value_schema=ctx.task.question.answer_schema,
        )
        return await create_ask(ctx, "question", ctx.task.question.gate, detail)
    if answer.value is None or answer.vote is None:
        return Done(ctx.step.input, "expired", unless_routed=StopError("nobody answered in time", "blocked"))
    if given.type != "chat_history":
        return Done(answer.value, "answered")
    said = (await ctx.values.load(answer.value)).data
    content = said if isinstance(said, str) else to_json(said)
    message = Message(role="user", content=content, timestamp=timestamp(answer.vote.at))
    conversation = Value("chat_history", given.data.with_messages((*given.data.messages, message)))
    return Done(await ctx.values.save(conversation, ctx.step.input), "answered")


async def _question(ctx: StepContext) -> str:
    try:
        return await ctx.render_data_text(ctx.task.question.text) if ctx.task.question.text else ""
    except TemplateError as error:
        raise FatalError(ctx.task.id, f"question: {error}") from None


def _last_reply(value: Value) -> str:
    if value.type != "chat_history":
        return value.data if value.type == "string" else ""
    return next((each.content for each in reversed(value.data.messages) if each.role == "assistant"), "")


def _check_approval(config: Approval, checker: ConfigChecker) -> TaskFields:
    approvers, quorum, expires = config.approvers, config.quorum, _expiry(config.expires, checker)
    if len(approvers) > limits.APPROVERS:
        message = f"an approval may have up to {limits.APPROVERS} approvers, and this one has {len(approvers):,}"
        checker.error("too_large", ("approvers",), f"{message}; list fewer")
    else:
        _check_approvers(approvers, checker)
    if not 1 <= quorum <= limits.QUORUM:
        checker.error("bad_quorum", ("quorum",), f"quorum must be from 1 to {limits.QUORUM}, not {quorum}")
    elif approvers and quorum > len(approvers):
        message = f"quorum is {quorum}, but approvers lists only {len(approvers)}; lower it, or add approvers"
        checker.error("bad_quorum", ("quorum",), message)
    names = tuple(name.strip() for name in approvers)
    rules = ApprovalRules(approvers=names, quorum=quorum, authenticated=config.authenticated, expires=expires)
    rules = _with_reminders(rules, config, checker)
    return {"question": Question(text=config.question or None, gate=rules, editable=config.editable)}


def _check_approvers(names: tuple[str, ...], checker: ConfigChecker) -> None:
    people: dict[str, str] = {}
    for index, name in enumerate(names):
        path = ("approvers", index)
        if len(name) > limits.NAME_CHARS:
            checker.error("too_large", path, f"a name may have up to {limits.NAME_CHARS} characters; shorten it")
        elif not (person := approver_key(name)):
            checker.error("bad_approver", path, "an approver's name is blank; fill it in, or remove it")
        elif person in people:
            message = f"{quoted(name)} and {quoted(people[person])} are one approver; keep one"
            checker.error("bad_approver", path, message)
        else:
            people[person] = name


def _check_ask(config: AskSection, checker: ConfigChecker) -> TaskFields | None:
    rules = _with_reminders(ApprovalRules(expires=_expiry(config.expires, checker)), config, checker)
    if config.schema_ is not None and (found := find_schema_error(config.schema_)):
        return checker.error("bad_schema", ("schema", *found[0]), f"ask.schema {found[1]}")
    return {"question": Question(text=config.question or None, gate=rules, answer_schema=config.schema_)}


def _expand_ask(task: AskTask, full: Expansion) -> None:
    if isinstance(task.ask, AskSection) and not find_schema_error(task.ask.schema_):
        full.output = task.ask.schema_


def _with_reminders(rules: ApprovalRules, config: Approval | AskSection, checker: ConfigChecker) -> ApprovalRules:
    def report(path: DataPath, problem: str) -> None:
        checker.error("bad_reminder", path, f"{format_path(path)} {problem}")

    return with_reminders(rules, config.remind, config.escalate, report)


def _expiry(text: str, checker: ConfigChecker) -> float | None:
    """Return the seconds that `expires` stands for, or `None` for never."""
    if text in ("", "never"):
        return None if text else limits.ASK_SECONDS
    try:
        if 0 < (seconds := parse_duration(text) / 1e9) <= _MOST_DAYS * 24 * 3600:
            return seconds
        problem = f"{quoted(text)} must be above zero and at most {_MOST_DAYS}d"
    except ValueError as error:
        problem = str(error)
    return checker.error(
        "bad_expires", ("expires",), f'expires: {shortened(problem, 260)}; for no deadline, write "never"'
    )


APPROVAL = Handler(
    name="approval",
    run=approval,
    config=Approval,
    check=_check_approval,
    evals=("approved", "rejected", "expired"),
    success_eval="approved",
    verb=Verb("approval", ApprovalTask, shorthand="question"),
)
ASK = Handler(
    name="ask",
    run=ask,
    config=AskSection,
    check=_check_ask,
    output=UNKNOWN,
    keeps_conversation=True,
    evals=("answered", "expired"),
    success_eval="answered",
    verb=Verb("ask", AskTask, _expand_ask, shorthand="question"),
)
