"""One model call under a `retry_policy`.

Each request has its own claim and stored result, failures included. An activity try reads those that exist, makes at
most one more, and leaves the backoff to Temporal. So the attempts left, the fallback and the working time are exact
after any crash, and a lost worker changes none of them.
"""

import itertools
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from temporalio import activity

from ...runtime.secrets import masking_note
from ...runtime.stopwatch import Stopwatch
from ...schemas import limits
from ...schemas.base import Frozen
from ...schemas.budget import MODEL_LIMITS, reached
from ...schemas.conversation import Message, timestamp
from ...schemas.plan import RetryRules
from ...schemas.text import clip
from ...schemas.usage import Usage
from ..calls import Call, claimed, name_of
from ..models.answers import fault_of, without_reasoning
from ..models.errors import ModelError
from ..models.exchange import ModelReply, ModelRequest
from .errors import AttemptError, BackOffError, OverBudgetError, UnfitError
from .pricing import Meter, is_priced
from .scene import Work
from .streaming import live_text

_CLOCK_SLACK_SECONDS = 0.1


class RequestResult(Frozen):
    message: str | None = None
    """Digest of the reply."""
    model: str = ""
    finish_reason: str = ""
    warning: str | None = None
    error: str | None = None
    backoff: float | None = None
    """The planned wait before the next request, if the error is one that another request may not have."""
    at: float
    seconds: float
    usage: Usage


@dataclass(frozen=True)
class Reply:
    message: Message
    model: str
    finish_reason: str
    requests: int
    """How many the attempt has made so far."""
    failures: int
    """How many of those failed."""


async def ask_model(work: Work, request: ModelRequest, after: Reply | None = None) -> Reply:
    """Get a reply that is a whole answer, or fail the attempt. `request.model` comes from the task's candidates.

    A further question in the same attempt gives the last reply as `after`. Its requests are then numbered on from
    there, and share the attempt's budget and `retry_policy`.
    """
    scene, attempt = work.scene, work.attempt
    allowed, question = scene.retry.requests, _question(work, attempt.number)
    first, failures = (after.requests, after.failures) if after else (0, 0)
    if after and reached(attempt.allowance, work.usage, MODEL_LIMITS):
        raise OverBudgetError("the model has to be asked once more, and the budget is used up")
    for number in itertools.count(first):
        if work.call_seconds <= 0:
            raise AttemptError(work.out_of_time)
        async with claimed(scene.values.store, scene.run.key, f"{question}-{number}", RequestResult) as call:
            result = call.result or await _request(work, call, request, failures, f"{question}-{number}")
        work.seconds += result.seconds
        work.usage += result.usage
        if result.warning:
            work.warn(result.warning)
        if result.message is not None:
            message = await _loaded(work, result.message, request)
            if fault := fault_of(message, result.finish_reason, allow_truncated=scene.task.model.allow_truncated):
                raise AttemptError(f"the reply of {result.model} {fault}{_quoted(message)}")
            return Reply(message, result.model, result.finish_reason, number + 1, failures)
        failures += 1
        error = f"{result.error} (request {failures} of {allowed})" if allowed > 1 else str(result.error)
        if result.backoff is None or failures >= allowed:
            raise AttemptError(error)
        if reached(attempt.allowance, work.usage, MODEL_LIMITS):
            raise OverBudgetError(error)
        if work.time_left is not None and result.backoff >= work.time_left:
            raise AttemptError(f"{work.out_of_time} before the next request was due; the last one failed: {error}")
        work.seconds += result.backoff
        wait = min(result.at + result.backoff - time.time(), result.backoff)
        # On a later try, Temporal has done the waiting. On a first one, the worker that stored this died before it
        # could ask for the wait.
        if call.result is None or (activity.info().attempt == 1 and wait > _CLOCK_SLACK_SECONDS):
            raise BackOffError(error, wait)
    raise AssertionError("unreachable")


async def earlier_answer(work: Work, request: ModelRequest) -> str | None:
    """Return the text that the model answered in the attempt before this one, if it gave a whole answer."""
    if work.attempt.number == 0:
        return None
    question = _question(work, work.attempt.number - 1)
    for number in itertools.count():
        async with claimed(work.scene.values.store, work.scene.run.key, f"{question}-{number}", RequestResult) as call:
            if (result := call.result) is None:
                return None
        if result.message is not None:
            message = await _loaded(work, result.message, request)
            return None if fault_of(message, result.finish_reason) else message.content
    raise AssertionError("unreachable")


def _question(work: Work, attempt: int) -> str:
    # After a Reset the same place may hold another question, which must not get the old answer.
    scene = work.scene
    return name_of(*work.place, attempt, scene.run.pin, work.attempt.value.encode().decode(), scene.instruction)


async def _loaded(work: Work, digest: str, request: ModelRequest) -> Message:
    (message,) = await work.scene.values.conversations.load_messages([digest])
    return without_reasoning(message, request.messages)


def _quoted(reply: Message) -> str:
    calls = (f"{call.function.name}({call.function.arguments})" for call in reply.calls)
    said = " ".join(filter(None, (reply.content.strip(), *calls)))
    return said and f". It was: {json.dumps(clip(said, limits.ERROR_CHARS // 2), ensure_ascii=False)}"


async def _request(
    work: Work, call: Call[RequestResult], request: ModelRequest, failures: int, name: str
) -> RequestResult:
    rules = work.scene.retry
    candidates = _candidates(work, failures)
    clock, meter = Stopwatch(work.call_seconds), Meter(work.scene.services.backends, request)
    meter.add_lost(*candidates[0], call.earlier_starts)
    try:
        async with live_text(work, name) as on_text:
            reply, model = await _first_to_serve(work, call, candidates, meter, clock, on_text)
    except TimeoutError:
        # The task's own deadline is final. The default one stands for a network timeout.
        reply, model = ModelError(work.out_of_time, "timeout" if work.time_left is None else "permanent"), ""
    except ModelError as error:
        reply, model = error, ""
    now = datetime.now(UTC)
    result = partial(RequestResult, at=round(now.timestamp(), 3), seconds=round(clock.used, 3))
    usage = meter.used + Usage(model_calls=1, repeated_calls=call.earlier_starts)

    async def keep() -> RequestResult:
        if isinstance(reply, ModelError):
            wait = backoff(rules, failures + 1, reply) if reply.retryable else None
            return result(error=str(reply), backoff=wait, usage=usage)
        message = _message(reply, request, name_of(work.scene.run.key, name), now)
        (digest,) = await work.scene.values.conversations.save_messages([message])
        notes = [f"{model} was asked without: {', '.join(reply.dropped)}"] if reply.dropped else []
        notes += [masking_note(f"a reply of {model}")] if reply.masked else []
        warning = "; ".join(notes) or None
        return result(message=digest, model=model, finish_reason=reply.finish_reason, warning=warning, usage=usage)

    return await call.finish(keep)


def _candidates(work: Work, failures: int) -> list[tuple[str, str]]:
    scene, rules = work.scene, work.scene.retry
    choice = scene.pinned.pin.choices[scene.task.id]
    for provider in choice.providers:
        # Without this, a worker that lacks OPENAI_BASE_URL would send a local model's prompts to OpenAI.
        if lacking := [name for name in scene.pinned.pin.needs[provider] if not scene.services.environ.get(name)]:
            raise UnfitError(
                f"the run began with {' and '.join(lacking)} set for the provider {provider}, and this worker has "
                f"not; set it and run `chainwright up`, or restart `chainwright worker`"
            )
        if problem := scene.services.backends.problem(provider):
            raise UnfitError(problem)
    fallback = rules.fallback_model if 0 < rules.fallback_after <= failures else None
    pairs = [
        (provider, model) for model in ([fallback] if fallback else choice.models) for provider in choice.providers
    ]
    if work.attempt.allowance.cost is None:
        return pairs
    if not (priced := [pair for pair in pairs if is_priced(scene.services.backends, *pair)]):
        raise UnfitError(f"the run has a cost limit, and this worker knows no price for {'/'.join(pairs[0])}")
    return priced


async def _first_to_serve(
    work: Work,
    call: Call[RequestResult],
    candidates: list[tuple[str, str]],
    meter: Meter,
    clock: Stopwatch,
    on_text: Callable[[str], None] | None,
) -> tuple[ModelReply, str]:
    backends = work.scene.services.backends
    fallback, usual = (
        work.scene.retry.fallback_model,
        work.scene.pinned.pin.choices[work.attempt.task].models,
    )
    passed_over: list[ModelError] = []
    for provider, model in candidates:
        try:
            # Waiting for a turn is neither working time nor a call in flight.
            async with backends.turn(provider):
                if not passed_over:
                    await call.start(repeatable=True)
                async with clock.running():
                    reply = await meter.complete(provider, model, on_text)
            return reply, model
        except ModelError as error:
            passed_over.append(error)
            # The fallback model may be at another provider than the one that keeps failing.
            falls_back = model == fallback and model not in usual
            if not (error.try_next or error.kind == "capacity" or falls_back):
                raise error.reworded(_all_of(passed_over)) from None
    # One that is down may be back for the next request, even if the others lack the model.
    raise next((each for each in passed_over if each.retryable), passed_over[-1]).reworded(_all_of(passed_over))


def _all_of(errors: list[ModelError]) -> str:
    return "\n".join(str(error) for error in reversed(errors))


def backoff(rules: RetryRules, failures: int, error: ModelError) -> float:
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
        unique = call.id if call.id and call.id not in taken else f"call_{name_of(name, position)[:24]}"
        taken.add(unique)
        calls.append(call.model_copy(update={"id": unique}))
    return reply.message.model_copy(update={"id": name[:16], "calls": tuple(calls), "timestamp": timestamp(now)})
