"""Checks a session's logs for violations. A run's own record can show a violation, but never rule one out."""

import math
from collections import Counter, defaultdict
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

from .evidence import CALL_PATHS, FAILURES, ROUNDS, SIDE_EFFECTS
from .trip_checks import TripChecks

_OUTCOMES = {"approve": "approved", "reject": "rejected", "retry": "retried", "done": "done", "fail": "failed"}
# The order in which the model's report lists the results of a round.
_REPORT = ("model/report", "task/read", "task/pay", "task/note", "model/plan", "model/read", "model/pay", "model/note")
_BOOKED = ["reserve", "label", "book"]
_LEDGERS = {"COMPLETED": [*_BOOKED, "pay"], "FAILED": [*_BOOKED, "unbook"], "BLOCKED": _BOOKED}
"""The effects that an order must have had, by its status."""


def _grouped(items, name):
    groups = defaultdict(list)
    for item in sorted(items, key=attrgetter("at")):
        groups[getattr(item, name)].append(item)
    return dict(groups)


class Verifier:
    def __init__(self, evidence):
        self._evidence = evidence
        self._trips = TripChecks(evidence)
        self._starts = _grouped(evidence.starts, "ref")
        self._effects = _grouped(evidence.effects, "ref")
        self._calls_of_run = _grouped(evidence.starts, "run")
        self._repeats = [pair for starts in self._starts.values() for pair in pairwise(starts)]
        self._answers = _grouped(evidence.answers, "ask")
        # A contrary answer is sent only once the first is acknowledged or its run is over.
        self._first_answers = [answers[0] for answers in self._answers.values()]
        self._verdicts = _grouped((each for each in self._first_answers if each.kind == "approval"), "ref")
        self._decisions = _grouped((each for each in self._first_answers if each.kind == "unknown_outcome"), "ref")

    @cached_property
    def violations(self):
        checks = {
            "runs lost or stuck": self._lost_runs,
            "runs with a wrong output": self._wrong_outputs,
            "side effects not approved": self._unapproved,
            "side effects with other arguments than approved": self._altered,
            "side effects repeated without an operator's retry": self._unauthorized_repeats,
            "side effects missing or doubled": self._miscounted_effects,
            "runs whose ledger disagrees with their status": self._wrong_ledgers,
            "runs whose random value changed": self._changed_tickets,
            "acknowledged answers lost": self._lost_answers,
            "calls repeated after their result was stored": self._repeats_of_finished,
            "repeats of a call that had no kill or failure": self._repeats_without_kill,
            "runs whose record leaves out a repeat": self._unrecorded_repeats,
            **self._trips.checks,
        }
        return {name: list(check()) for name, check in checks.items()}

    @cached_property
    def event_counts(self):
        """The counts of events that must each have happened for a session without violations to mean anything."""
        evidence, repeats = self._evidence, Counter(again.kind for _, again in self._repeats)
        actions = Counter((each.kind, each.action) for each in self._first_answers)
        failures = Counter(failure.rpartition(" ")[0] for failure in self._failures_without_kill())
        paths = sum((ending.tool_calls for ending in evidence.endings.values()), Counter())
        statuses = Counter(map(self._status, evidence.orders))
        return {
            **{f"side effects with a {how}": failures[how] for how in (each.rpartition(" ")[0] for each in FAILURES)},
            **{f"orders {status}": statuses[status] for status in _LEDGERS},
            **{path: paths[path] for path in CALL_PATHS},
            "kills of a worker": sum(bool(kill.workers) for kill in evidence.kills),
            "kills of the server": sum("server" in kill.kind for kill in evidence.kills),
            "continue-as-new": sum(ending.executions - 1 for ending in evidence.endings.values()),
            "approvals": actions["approval", "approve"],
            "approvals with an edit": sum(each.edited for each in self._first_answers),
            "rejections": actions["approval", "reject"],
            "contrary second answers": sum(each.acknowledged for _, *later in self._answers.values() for each in later),
            "answers while no worker was up": sum(
                each.acknowledged and not each.workers_up for each in self._first_answers
            ),
            "unknown outcomes decided as done": actions["unknown_outcome", "done"],
            "unknown outcomes decided by a retry": actions["unknown_outcome", "retry"],
            "model calls repeated": repeats["model"],
            "reads repeated": repeats["read"],
            **self._trips.event_counts,
        }

    @cached_property
    def gaps(self):
        evidence = self._evidence
        found = [f"no {name}" for name, count in self.event_counts.items() if not count]
        if idle := sum(not kill.runs_in_flight for kill in evidence.kills):
            found.append(f"{idle} kills came while no run was in flight")
        failed = {each.ref for each in self._first_answers if each.action == "fail"}
        finished = (starts[-1] for ref, starts in self._starts.items() if ref not in failed)
        if unseen := sum(call.receipt not in evidence.stored for call in finished):
            found.append(f"the results of {unseen} calls were never seen in the store")
        return found

    @property
    def passed(self):
        return not self.gaps and not any(self.violations.values())

    def report(self):
        evidence = self._evidence
        rows = {
            "runs": len(evidence.amounts) + len(evidence.orders) + len(evidence.trips),
            "calls": len(self._starts),
            "side effects": len(evidence.effects),
            "kills": len(evidence.kills),
            **{f"  {kind}": count for kind, count in Counter(kill.kind for kill in evidence.kills).most_common()},
            "fewest runs in flight at a kill": min((kill.runs_in_flight for kill in evidence.kills), default=0),
            "partitions": len(evidence.partitions),
            "side effects made by a worker that was cut off": sum(
                each.worker == effect.worker and each.at < effect.at < each.healed
                for each in evidence.partitions
                for effect in evidence.effects
            ),
            **self.event_counts,
            "side effects started again by the operator": sum(again.kind in SIDE_EFFECTS for _, again in self._repeats),
            "repeats in the run records": sum(ending.repeated_calls for ending in evidence.endings.values()),
            "lost_worker asks": sum(each.kind == "lost_worker" for each in self._first_answers),
        }
        lines = [f"{name:<50}{count:>6}" for name, count in rows.items()]
        lines += ["", *(f"{name:<50}{len(found):>6}" for name, found in self.violations.items()), ""]
        lines += [f"{name}: {each}" for name, found in self.violations.items() for each in found[:5]]
        lines += [f"incomplete session: {each}" for each in self.gaps]
        return "\n".join([*lines, "PASSED" if self.passed else "FAILED"])

    def _failures_without_kill(self):
        """Yield the injected failures, except where a kill of the worker may have ended the call first."""
        calls = {call.receipt: call for call in self._evidence.starts}
        killed = {worker: kill.at for kill in self._evidence.kills for worker in kill.workers}
        for receipt, failure in self._evidence.failures.items():
            call = calls.get(receipt)
            decisions = self._decisions.get(call.ref, ()) if call else ()
            if not call or any(call.at < each.at < killed.get(call.worker, math.inf) for each in decisions):
                yield failure

    def _completed(self):
        """Return the runs of the `rounds` chain that have completed."""
        return {run: self._evidence.endings[run] for run in self._evidence.amounts if self._status(run) == "COMPLETED"}

    def _status(self, run):
        ending = self._evidence.endings.get(run)
        return ending and ending.status.partition(" ")[0]

    def _verdict(self, ref):
        return self._verdicts.get(ref, [None])[0]

    def _expected_calls(self, run):
        """Yield each call of a run with the amount that its input and verdicts imply, or `None` if it is not made."""
        for number in range(1, ROUNDS + 1):
            for ref in (f"{run}/{number}/{place}" for place in _REPORT):
                verdict = self._verdict(ref)
                yield ref, (verdict and verdict.amount) if ref.endswith("pay") else self._evidence.amounts[run]

    def _lost_runs(self):
        unfinished = [order for order in self._evidence.orders if self._status(order) not in _LEDGERS]
        for run in [*sorted(self._evidence.amounts.keys() - self._completed().keys()), *unfinished]:
            ending = self._evidence.endings.get(run)
            yield f"{run} is {ending.status if ending else 'gone'}"

    def _wrong_outputs(self):
        for run, ending in self._completed().items():
            expected = ""
            for ref, amount in self._expected_calls(run):
                receipt = self._starts[ref][-1].receipt if ref in self._starts else "(never called)"
                expected += "rejected\n" if amount is None else f"{receipt} {ref} {amount}\n"
            if ending.output != expected:
                yield f"{run} gave {ending.output!r}, not {expected!r}"

    def _unapproved(self):
        for call in self._evidence.starts:
            verdict = self._verdict(call.ref)
            if call.kind == "pay" and not (verdict and verdict.action == "approve" and verdict.at < call.at):
                yield call.ref

    def _altered(self):
        for call in self._evidence.starts:
            verdict = self._verdict(call.ref)
            if verdict and verdict.amount not in (None, call.amount):
                yield f"{call.ref} ran with {call.amount}, not {verdict.amount}"

    def _unauthorized_repeats(self):
        for ref, starts in self._starts.items():
            for earlier, call in pairwise(starts):
                retries = (each for each in self._decisions.get(ref, ()) if each.action == "retry")
                if call.kind in SIDE_EFFECTS and not any(earlier.at < retry.at < call.at for retry in retries):
                    yield ref

    def _miscounted_effects(self):
        """Check that each effect happened once. The operator retries only when the log has no effect."""
        for run in self._completed():
            for ref, amount in self._expected_calls(run):
                if ref.endswith(SIDE_EFFECTS) and amount is not None and len(self._effects.get(ref, ())) != 1:
                    yield f"{ref} took effect {len(self._effects.get(ref, ()))} times"

    def _wrong_ledgers(self):
        effects = _grouped(self._evidence.effects, "run")
        for order in self._evidence.orders:
            ledger, status = [each.kind for each in effects.get(order, ())], self._status(order)
            if ledger != _LEDGERS.get(status, ledger):
                yield f"{order} is {status}, with the effects {ledger}"

    def _changed_tickets(self):
        for run, calls in self._calls_of_run.items():
            if len(tickets := {call.ticket for call in calls}) > 1:
                yield f"{run} called with {sorted(map(str, tickets))}"

    def _lost_answers(self):
        for answer in (each for each in self._first_answers if each.acknowledged):
            ending = self._evidence.endings.get(answer.run)
            outcome = ending and ending.outcomes.get(answer.ask)
            ran = any(call.at > answer.at for call in self._starts.get(answer.ref, ()))
            if outcome != _OUTCOMES[answer.action]:
                yield f"{answer.ask} of {answer.run} got {answer.action}, and its outcome is {outcome}"
            elif answer.ref and ran != (answer.action in ("approve", "retry")) and (ran or not self._given_up(answer)):
                yield f"{answer.ref} got {answer.action}, and then {'ran' if ran else 'did not run'}"
            elif answer.kind == "approval" and answer is not self._verdict(answer.ref):
                yield f"{answer.ref} was asked about again"

    def _given_up(self, answer):
        """Return whether the operator failed this call after a kill, which can come before its tool logs anything."""
        failures = [each for each in self._decisions.get(answer.ref, ()) if each.action == "fail"]
        return any(answer.at < kill.at < each.at for each in failures for kill in self._evidence.kills if kill.workers)

    def _repeats_of_finished(self):
        for earlier, again in self._repeats:
            if earlier.receipt in self._evidence.stored:
                yield f"{again.ref}: the store had its result"
            elif any(earlier.at < call.at < again.at for call in self._calls_of_run[again.run]):
                yield f"{again.ref}: its run had continued to another call"

    def _repeats_without_kill(self):
        for earlier, again in self._repeats:
            killed = any(earlier.worker in kill.workers and kill.at < again.at for kill in self._evidence.kills)
            if not killed and earlier.receipt not in self._evidence.failures:
                yield f"{again.ref}: {earlier.worker} was alive"

    def _unrecorded_repeats(self):
        logged = Counter(again.run for _, again in self._repeats)
        for run, ending in self._completed().items():
            if ending.repeated_calls < logged[run]:
                yield f"{run} records {ending.repeated_calls} of {logged[run]}"
