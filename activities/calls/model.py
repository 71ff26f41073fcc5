"""Makes one model call, under the task's `retry_policy`.

Each request has its own claim and stored result, failures included. An activity try reads those that exist, makes at
most one more, and leaves the backoff to Temporal. So the attempts left, the fallback and the working time are exact
after any crash, and a lost worker changes none of them.
"""

import itertools
import json
import random
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from ...runtime.secrets import masking_warning
from ...runtime.stopwatch import Stopwatch
from ...runtime.store.live import TextPublisher
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.budget import MODEL_LIMITS, Usage, reached_limit
from ...schemas.call_log import ModelCallRecord, SentRequest
from ...schemas.live import Token
from ...schemas.plan import RetryRules
from ...schemas.text import clip
from ...schemas.values import Message, timestamp
from ..attachments.requests import with_contents
from ..context import StepContext
from ..errors import AttemptError, BackOffError, OverBudgetError, WorkerNotReadyError
from ..models.answers import reply_problem, without_reasoning
from ..models.errors import ModelError
from ..models.types import ModelReply, ModelRequest
from ..once import ClaimedCall, claimed, stable_id
from .log import save_request
from .usage import Meter, is_priced

_CLOCK_SLACK_SECONDS = 0.1


class ModelCallResult(Frozen):
    """The stored result of one request to a model."""

    message: str | None = None
    """The digest of the reply."""
    model: str = ""
    finish_reason: str = ""
    warning: str | None = None
    error: str | None = None
    backoff: float | None = None
    """The planned wait before the next request, if the error is one that another request may not have."""
    at: float
    seconds: float
    usage: Usage
    asked: str = ""
    """As in `Meter`."""
    outage: bool = False
    """As in `ModelError`."""


@dataclass(frozen=True)
class ModelAnswer:
    """A complete reply."""

    message: Message
    model: str
    finish_reason: str
    requests: int
    """The number of requests that the attempt has made so far."""
    failures: int
    """The number of those that failed."""


async def ask_model(ctx: StepContext, request: ModelRequest, after: ModelAnswer | None = None) -> ModelAnswer:
    """Return a complete reply, or fail the attempt. `request.model` is filled in from the task's candidates.

    A second question in the same attempt passes the last reply as `after`. Its requests continue the numbering, and
    share the attempt's budget and `retry_policy`.
    """
    # The attempt is no part of the name, so that the text of another attempt replaces this one's.
    name = stable_id(ctx.run.key, *ctx.visit, ctx.step.value.encode().decode())[:16]
    empty = Token(run_id=ctx.services.activity.workflow_id, task=ctx.task.id, message=name, text="")
    live, answer = TextPublisher(ctx.values.store, {empty.run_id, ctx.origin.run_id}, empty), None
    try:
        return (answer := await _ask(ctx, request, after, live))
    finally:
        await live.close(answer and answer.message.content.lstrip())


async def _ask(ctx: StepContext, request: ModelRequest, after: ModelAnswer | None, live: TextPublisher) -> ModelAnswer:
    allowed, question = ctx.retry_rules.requests, question_id(ctx, ctx.step.number)
    first, failures = (after.requests, after.failures) if after else (0, 0)
    if after and reached_limit(ctx.step.allowance, ctx.usage, MODEL_LIMITS):
        raise OverBudgetError("the model has to be asked once more, and the budget is used up")
    sent = await save_request(ctx, request)
    for number in itertools.count(first):
        if ctx.call_seconds <= 0:
            raise AttemptError(ctx.timeout_message)
        name = f"{question}-{number}"
        async with claimed(ctx.values.store, ctx.run.key, name, ModelCallResult) as call:
            result = call.result or await _request(ctx, call, request, failures, name, live)
        ctx.count(result)
        ctx.calls.append(_record_of(sent, result))
        if result.message is not None:
            message = await _loaded(ctx, result.message, request)
            allow_truncated = None if ctx.task.short else ctx.task.model.allow_truncated
            if problem := reply_problem(message, result.finish_reason, allow_truncated=allow_truncated):
                raise AttemptError(f"the reply of {result.model} {problem}{_quoted(message)}")
            return ModelAnswer(message, result.model, result.finish_reason, number + 1, failures)
        failures += 1
        error = f"{result.error} (request {failures} of {allowed})" if allowed > 1 else str(result.error)
        if result.backoff is None or failures >= allowed:
            raise AttemptError(error)
        if reached_limit(ctx.step.allowance, ctx.usage, MODEL_LIMITS):
            raise OverBudgetError(error)
        if ctx.time_left is not None and result.backoff >= ctx.time_left:
            raise AttemptError(f"{ctx.timeout_message} before the next request was due; the last one failed: {error}")
        ctx.seconds += result.backoff
        wait = min(result.at + result.backoff - time.time(), result.backoff)
        # On a later try, Temporal has done the waiting. On a first one, the worker that stored this died before it
        # could ask for the wait.
        if call.result is None or (ctx.services.activity.is_first_try and wait > _CLOCK_SLACK_SECONDS):
            raise BackOffError(error, wait)
    raise AssertionError("unreachable")


async def earlier_answer(ctx: StepContext, request: ModelRequest) -> str | None:
    """Return the text that the model answered in the attempt before this one, if the reply was complete."""
    if ctx.step.number == 0:
        return None
    question = question_id(ctx, ctx.step.number - 1)
    for number in itertools.count():
        async with claimed(ctx.values.store, ctx.run.key, f"{question}-{number}", ModelCallResult) as call:
            if (result := call.result) is None:
                return None
        if result.message is not None:
            message = await _loaded(ctx, result.message, request)
            return None if reply_problem(message, result.finish_reason) else message.content
    raise AssertionError("unreachable")


def question_id(ctx: StepContext, attempt: int) -> str:
    """Return the prefix of the claim names of an attempt's requests."""
    # After a Reset the same visit may ask another question, so the name covers the input and all else that is asked.
    # A template counts by what it reads: with `now` in it, each try renders another text, and would pay again.
    templates = [*ctx.task.attach, *([ctx.task.instruction or ""] if ctx.task.short else [])]
    asked = (ctx.step.value.encode().decode(), ctx.instruction, *ctx.inputs_of(templates))
    return stable_id(*ctx.visit, attempt, ctx.run.pin, *asked)


def _record_of(sent: SentRequest, result: ModelCallResult) -> ModelCallRecord:
    return ModelCallRecord(
        request=sent,
        model=result.asked or result.model,
        reply=result.message,
        finish_reason=result.finish_reason,
        error=result.error,
        outage=result.outage,
        seconds=result.seconds,
        usage=result.usage,
    )


async def _loaded(ctx: StepContext, digest: str, request: ModelRequest) -> Message:
    (message,) = await ctx.values.conversations.load_messages([digest])
    return without_reasoning(message, request.messages)


def _quoted(reply: Message) -> str:
    calls = (f"{call.function.name}({call.function.arguments})" for call in reply.calls)
    said = " ".join(filter(None, (reply.content.strip(), *calls)))
    return said and f". It was: {json.dumps(clip(said, limits.ERROR_CHARS // 2), ensure_ascii=False)}"


async def _request(
    ctx: StepContext,
    call: ClaimedCall[ModelCallResult],
    request: ModelRequest,
    failures: int,
    name: str,
    live: TextPublisher,
) -> ModelCallResult:
    rules = ctx.retry_rules
    candidates = _candidates(ctx, failures)
    clock, meter = Stopwatch(ctx.call_seconds), Meter(ctx.services.models, request)
    meter.add_lost(*candidates[0], call.earlier_starts)
    try:
        reply, model = await _try_candidates(ctx, call, candidates, meter, clock, live)
    except TimeoutError:
        # The task's own deadline is final. The default one stands for a network timeout.
        reply, model = ModelError(ctx.timeout_message, "timeout" if ctx.time_left is None else "permanent"), ""
    except ModelError as error:
        reply, model = error, ""
    now = datetime.now(UTC)
    result = partial(ModelCallResult, at=round(now.timestamp(), 3), seconds=round(clock.used, 3), asked=meter.asked)
    usage = meter.used + Usage(model_calls=int(bool(meter.asked)), repeated_calls=call.earlier_starts)

    async def build_result() -> ModelCallResult:
        if isinstance(reply, ModelError):
            wait = _backoff(rules, failures + 1, reply) if reply.retryable else None
            return result(error=str(reply), backoff=wait, usage=usage, outage=reply.outage)
        message = _message(reply, request, stable_id(ctx.run.key, name), now)
        (digest,) = await ctx.values.conversations.save_messages([message])
        notes = [f"{model} was asked without: {', '.join(reply.dropped)}"] if reply.dropped else []
        notes += [masking_warning(f"a reply of {model}")] if reply.masked else []
        warning = "; ".join(notes) or None
        return result(message=digest, model=model, finish_reason=reply.finish_reason, warning=warning, usage=usage)

    return await call.finish(build_result)


def _candidates(ctx: StepContext, failures: int) -> list[tuple[str, str]]:
    """Return the providers and models to try for the next request, in order."""
    rules = ctx.retry_rules
    choice = ctx.pin.choices[ctx.task.id]
    for provider in choice.providers:
        # Without this, a worker that lacks OPENAI_BASE_URL would send a local model's prompts to OpenAI.
        if lacking := [name for name in ctx.pin.needs[provider] if not ctx.services.environ.get(name)]:
            raise WorkerNotReadyError(
                f"the run started with {' and '.join(lacking)} set for the provider {provider}, and this worker has "
                f"not; set it and run `chainwright up`, or restart `chainwright worker`"
            )
        if problem := ctx.services.models.problem(provider):
            raise WorkerNotReadyError(problem)
    fallback = rules.fallback_model if 0 < rules.fallback_after <= failures else None
    pairs = [
        (provider, model) for model in ([fallback] if fallback else choice.models) for provider in choice.providers
    ]
    if ctx.step.allowance.cost is None:
        return pairs
    if not (priced := [pair for pair in pairs if is_priced(ctx.services.models, *pair)]):
        raise WorkerNotReadyError(f"the run has a cost limit, and this worker knows no price for {'/'.join(pairs[0])}")
    return priced


async def _try_candidates(
    ctx: StepContext,
    call: ClaimedCall[ModelCallResult],
    candidates: list[tuple[str, str]],
    meter: Meter,
    clock: Stopwatch,
    live: TextPublisher,
) -> tuple[ModelReply, str]:
    models = ctx.services.models
    fallback, usual = ctx.retry_rules.fallback_model, ctx.pin.choices[ctx.task.id].models
    errors: list[ModelError] = []
    for number, (provider, model) in enumerate(candidates, 1):
        try:
            # Waiting for the rate limiter is neither working time nor a call in flight.
            async with models.rate_limited(provider):
                messages, left_out = await with_contents(
                    ctx, meter.request.messages, provider, model, is_last=number == len(candidates)
                )
                if not meter.asked:
                    await call.start(repeatable=True)
                async with clock.running():
                    reply = await meter.complete(provider, model, live, messages)
            return reply.replace(dropped=(*reply.dropped, *dict.fromkeys(left_out))), model
        except ModelError as error:
            errors.append(error)
            # The fallback model may be at another provider than the one that keeps failing.
            falls_back = model == fallback and model not in usual
            if not (error.try_next or error.kind == "capacity" or falls_back):
                raise error.with_message(_all_of(errors)) from None
    # A provider that is down may be back for the next request, even if the others lack the model.
    raise next((each for each in errors if each.retryable), errors[-1]).with_message(_all_of(errors))


def _all_of(errors: list[ModelError]) -> str:
    return "\n".join(str(error) for error in reversed(errors))


def _backoff(rules: RetryRules, failures: int, error: ModelError) -> float:
    wait = min(rules.initial_backoff * 2 ** min(failures - 1, 64), rules.max_backoff or limits.BACKOFF_SECONDS)
    if error.kind == "rate_limit":
        wait = max(wait, rules.rate_limit_min_wait)
    wait = max(wait, error.retry_after or 0)
    return min(wait * (1 + random.random() * max(rules.jitter, 0)), limits.BACKOFF_SECONDS)


def _message(reply: ModelReply, request: ModelRequest, name: str, now: datetime) -> Message:
    taken = {call.id for message in request.messages for call in message.calls}
    calls = []
    for position, call in enumerate(reply.calls):
        # Some servers number each reply's calls from 0.
        unique = call.id if call.id and call.id not in taken else f"call_{stable_id(name, position)[:24]}"
        taken.add(unique)
        calls.append(call.replace(id=unique))
    return reply.message.replace(id=name[:16], calls=tuple(calls), timestamp=timestamp(now))
