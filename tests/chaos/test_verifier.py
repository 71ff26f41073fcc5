"""The verifier finds violations: each test alters the logs of a session that has none."""

from collections import Counter
from dataclasses import replace

import pytest
from chaos.evidence import (
    CALL_PATHS,
    FAILURES,
    MOVED,
    TRIP_ENDINGS,
    TRIP_STEPS,
    Kill,
    LoggedCall,
    RunEnding,
    SentAnswer,
    SessionLog,
    Trip,
)
from chaos.verifier import Verifier

PLACES = ("task/read", "task/pay", "task/note", "model/plan", "model/read", "model/pay", "model/note", "model/report")
REFS = [f"run/{number}/{place}" for number in (1, 2) for place in PLACES]
READ, APPROVED, RETRIED, PLAN, _, EDITED, DONE, _, ONCE, REJECTED, NOTE = REFS[:11]


def time_of(ref):
    return 10 * REFS.index(ref)


def call(ref, later=0, worker="survivor"):
    kind = "model" if ref.endswith(("plan", "report")) else ref.rpartition("/")[2]
    at = time_of(ref) + later
    return LoggedCall(kind, ref, 70 if ref == EDITED else 7, worker, f"#{at + 100:012}", at)


def answer(ref, action, later=-1):
    kind = "approval" if action in ("approve", "reject") else "unknown_outcome"
    amount = call(ref).amount if action == "approve" else None
    return SentAnswer(f"ask {ref}", "run", kind, ref, action, amount, ref == EDITED, time_of(ref) + later, True, 0)


BOOKED = ("reserve", "label", "book")
ORDERS = {"COMPLETED": (*BOOKED, "pay"), "FAILED": (*BOOKED, "unbook"), "BLOCKED": BOOKED}


def order_effect(status, kind, at=500):
    return LoggedCall(kind, f"{status}/task/{kind}", 7, "survivor", f"#{status}-{kind}", at)


def trip_effect(trip, kind):
    """Return a trip's side effect. They come two seconds apart, and their undos in the reverse order."""
    name, is_undo = kind.removeprefix("un"), kind.startswith("un")
    at = 700 + (20 - [*TRIP_STEPS].index(name) if is_undo else 2 * [*TRIP_STEPS].index(name))
    undoes = f"#{trip}-{name} and the rest of its result" if is_undo else None
    amount = {"deposit": 1, "rest": 2}.get(name, 7)
    return LoggedCall(kind, f"{trip}/task/{kind}", amount, "survivor", f"#{trip}-{kind}", at, undoes=undoes)


def add_trips(evidence):
    """Add a trip with each ending, which is also its id."""
    for ending, status in TRIP_ENDINGS.items():
        cancelled = 701.5 if status == "CANCELLED" else None
        evidence.trips.append(Trip(ending, ending, (1, 2), 600, [("a", 599), ("a", 601), ("b", 602)], cancelled))
        steps = [*TRIP_STEPS][: 2 if cancelled else None]
        kinds = steps if status == "COMPLETED" else [*steps, *(f"un{name}" for name in steps)]
        evidence.effects += [trip_effect(ending, kind) for kind in kinds]
        evidence.endings[ending] = RunEnding("FAILED as planned" if status == "FAILED" else status, None, 0, {}, 1)
    evidence.starts.insert(0, started := replace(trip_effect("is cancelled in a call", "room"), at=701))
    evidence.stored.add(started.receipt)


@pytest.fixture
def evidence():
    """The logs of a run in which everything happens once, an order and a trip with each ending, and no violation."""
    evidence = rounds()
    add_trips(evidence)
    evidence.orders = list(ORDERS)
    evidence.effects += [order_effect(status, kind) for status in ORDERS for kind in ORDERS[status]]
    evidence.endings |= {
        status: RunEnding(f"{status} for a reason", None, 0, {}, 1, Counter(CALL_PATHS)) for status in ORDERS
    }
    evidence.failures = {f"#failure-{index}": failure for index, failure in enumerate(FAILURES)}
    return evidence


def rounds():
    finished = {ref: call(ref) for ref in REFS if ref != REJECTED}
    answers = [answer(ref, "reject" if ref == REJECTED else "approve") for ref in REFS if ref.endswith("pay")]
    answers += [answer(RETRIED, "retry"), answer(DONE, "done", 2)]
    words = {"approve": "approved", "reject": "rejected", "retry": "retried", "done": "done"}
    lines = [f"{each.receipt} {ref} {each.amount}\n" if (each := finished.get(ref)) else "rejected\n" for ref in REFS]
    output = "".join([lines[7], *lines[:7], lines[15], *lines[8:15]])
    return SessionLog(
        amounts={"run": 7},
        starts=[*finished.values(), *(call(ref, -3, ref) for ref in (READ, RETRIED, PLAN))],
        effects=[each for each in finished.values() if each.kind in ("pay", "note")],
        answers=[*answers, answer(APPROVED, "reject", -0.5)],
        kills=[Kill("server and all workers", (ref,), time_of(ref) - 2, 1) for ref in (READ, RETRIED, PLAN)],
        stored={each.receipt for each in finished.values()},
        endings={"run": RunEnding("COMPLETED", output, 3, {each.ask: words[each.action] for each in answers}, 2)},
    )


def change(items, ref, **fields):
    index = next(index for index, item in enumerate(items) if item.ref == ref)
    items[index] = replace(items[index], **fields)


def drop(items, ref):
    items[:] = [item for item in items if item.ref != ref]


def end(evidence, **fields):
    evidence.endings["run"] = replace(evidence.endings["run"], **fields)


def ask_again(evidence):
    evidence.answers.append(replace(answer(EDITED, "approve", -0.5), ask="again"))
    evidence.endings["run"].outcomes["again"] = "approved"


def fail_only_in_a_killed_worker(evidence):
    evidence.failures[call(RETRIED, -3).receipt] = evidence.failures.popitem()[1]


ALTERATIONS = {
    "runs lost or stuck": [
        lambda e: e.amounts.update(other=1),
        lambda e: end(e, status="WAITING_APPROVAL"),
        lambda e: end(e, status="FAILED"),
        lambda e: e.endings.pop("BLOCKED"),
    ],
    "runs with a wrong output": [
        lambda e: end(e, output=e.endings["run"].output.replace(" 70", " 7")),
        lambda e: end(e, output=e.endings["run"].output.replace(call(READ).receipt, call(READ, -3).receipt)),
        lambda e: drop(e.starts, ONCE),
    ],
    "side effects not approved": [
        lambda e: e.starts.append(call(REJECTED)),
        lambda e: drop(e.answers, APPROVED),
        lambda e: change(e.starts, APPROVED, at=time_of(APPROVED) - 2),
    ],
    "side effects with other arguments than approved": [lambda e: change(e.starts, EDITED, amount=7)],
    "side effects repeated without an operator's retry": [
        lambda e: drop(e.answers, RETRIED),
        lambda e: e.starts.append(call(RETRIED, 1)),
        lambda e: e.starts.append(call(DONE, 3)),
    ],
    "side effects missing or doubled": [lambda e: drop(e.effects, NOTE), lambda e: e.effects.append(call(NOTE, 1))],
    "runs whose ledger disagrees with their status": [
        lambda e: e.effects.append(order_effect("FAILED", "pay")),
        lambda e: e.effects.append(order_effect("BLOCKED", "pay")),
        lambda e: e.effects.append(order_effect("COMPLETED", "unbook")),
        lambda e: e.effects.append(order_effect("COMPLETED", "pay")),
        lambda e: drop(e.effects, "COMPLETED/task/pay"),
    ],
    "runs whose random value changed": [lambda e: change(e.starts, NOTE, ticket="another")],
    "acknowledged answers lost": [
        lambda e: e.endings["run"].outcomes.update({f"ask {APPROVED}": "rejected"}),
        lambda e: e.endings["run"].outcomes.update({f"ask {DONE}": None}),
        lambda e: drop(e.starts, APPROVED),
        ask_again,
    ],
    "calls repeated after their result was stored": [
        lambda e: e.stored.add(call(PLAN, -3).receipt),
        lambda e: e.starts.append(call(ONCE, 25)),
    ],
    "repeats of a call that had no kill or failure": [
        lambda e: e.starts.append(call(ONCE, -1)),
        lambda e: e.kills.append(replace(e.kills.pop(), at=1000)),
    ],
    "runs whose record leaves out a repeat": [lambda e: end(e, repeated_calls=2)],
    "trips that did not end as planned": [
        lambda e: e.endings.pop("fails"),
        lambda e: e.endings.update(fails=replace(e.endings["fails"], status="FAILED for another reason")),
        lambda e: e.endings.update({"is cancelled": replace(e.endings["fails"], status="CANCELLED gave no answer")}),
        lambda e: e.endings.update(completes=replace(e.endings["fails"], status="WAITING")),
    ],
    "trips whose ledger does not balance": [
        lambda e: drop(e.effects, "is cancelled/task/unroom"),
        lambda e: drop(e.effects, "is cancelled/task/room"),
        lambda e: drop(e.effects, "completes/task/room"),
        lambda e: e.effects.append(trip_effect("fails", "unseat")),
        lambda e: e.effects.append(trip_effect("completes", "unhold")),
        lambda e: e.effects.extend(trip_effect("fails", kind) for kind in ("room", "unroom")),
    ],
    "undos out of order, or of something else": [
        lambda e: change(e.effects, "fails/task/unhold", at=712),
        lambda e: change(e.effects, "fails/task/unrest", at=730),
        lambda e: change(e.effects, "fails/task/unseat", undoes="#completes-seat"),
    ],
    "events lost, or taken twice": [
        lambda e: change(e.effects, "completes/task/rest", amount=1),
        lambda e: change(e.effects, "fails in a branch/task/deposit", amount=2),
        lambda e: drop(e.effects, "fails/task/rest"),
    ],
    "sleeps cut short": [lambda e: change(e.effects, "completes/task/seat", at=704.5)],
}


def test_a_session_without_violations_passes(evidence):
    assert Verifier(evidence).passed, Verifier(evidence).report()


def test_every_check_has_an_altered_log(evidence):
    assert Verifier(evidence).violations.keys() == ALTERATIONS.keys()


@pytest.mark.parametrize(("violation", "alter"), [(name, each) for name in ALTERATIONS for each in ALTERATIONS[name]])
def test_a_violation_is_found_and_named(evidence, violation, alter):
    alter(evidence)
    verifier = Verifier(evidence)

    assert not verifier.passed
    assert f"\n{violation}: " in verifier.report()


def test_a_record_may_count_a_start_that_never_reached_a_log(evidence):
    end(evidence, repeated_calls=4)

    assert Verifier(evidence).passed


@pytest.mark.parametrize(
    ("gap", "alter"),
    [
        ("no kills of the server", lambda e: setattr(e, "kills", [replace(k, kind="one worker") for k in e.kills])),
        ("no side effects with a gateway timeout", lambda e: e.failures.popitem()),
        ("no side effects with a gateway timeout", fail_only_in_a_killed_worker),
        ("no calls handed over to another worker", lambda e: [e.endings[o].tool_calls.pop(MOVED) for o in ORDERS]),
        ("no orders BLOCKED", lambda e: e.orders.pop()),
        ("no continue-as-new", lambda e: end(e, executions=1)),
        ("no contrary second answers", lambda e: e.answers.pop()),
        ("no model calls repeated", lambda e: e.starts.pop()),
        ("1 kills came while no run was in flight", lambda e: e.kills.append(Kill("server", (), 1000, 0))),
        ("no trip that is cancelled", lambda e: e.trips.pop()),
        ("no cancels during a side effect", lambda e: e.starts.pop(0)),
        ("no duplicate events", lambda e: [trip.events.pop(1) for trip in e.trips]),
        ("no events sent before their run started", lambda e: [setattr(trip, "started", 0) for trip in e.trips]),
        ("the results of 16 calls were never seen in the store", lambda e: e.stored.clear()),
    ],
)
def test_an_incomplete_session_fails_without_any_violation(evidence, gap, alter):
    alter(evidence)
    verifier = Verifier(evidence)

    assert (verifier.passed, verifier.gaps, any(verifier.violations.values())) == (False, [gap], False)


@pytest.mark.parametrize(("killed_at", "lost"), [(501.5, False), (500.5, True), (502.5, True)])
def test_an_approved_call_may_never_run_only_if_a_kill_made_the_operator_fail_it(evidence, killed_at, lost):
    approval = SentAnswer("approval", "FAILED", "approval", "FAILED/task/pay", "approve", 7, False, 501, True, 1)
    evidence.answers += [approval, replace(approval, ask="outcome", kind="unknown_outcome", action="fail", at=502)]
    evidence.endings["FAILED"].outcomes.update(approval="approved", outcome="failed")
    evidence.kills.append(Kill("one worker", ("worker",), killed_at, 1))

    assert bool(Verifier(evidence).violations["acknowledged answers lost"]) == lost
