"""Checks `remind` and `escalate`, which tasks and policy rules write in the same way."""

from collections.abc import Callable

from ..schemas import limits
from ..schemas.formats.policy import WrittenEscalation
from ..schemas.plan import ApprovalRules, Escalation
from ..schemas.text import approver_key
from .durations import parse_duration
from .findings import quoted
from .source.positions import DataPath

Report = Callable[[DataPath, str], None]
"""Reports a mistake, with words that follow the name of the field at this path."""


def with_reminders(
    rules: ApprovalRules, remind: tuple[str, ...], escalate: WrittenEscalation | None, report: Report
) -> ApprovalRules:
    """Return the rules with these reminders and this escalation."""
    if len(remind) > limits.REMINDERS:
        report(("remind",), f"may hold up to {limits.REMINDERS} times; remove some")
    times = {_delay(text, rules, ("remind", index), report) for index, text in enumerate(remind[: limits.REMINDERS])}
    rules = rules.replace(remind=tuple(sorted(times)))
    if escalate is None:
        return rules
    after = _delay(escalate.after, rules, ("escalate", "after"), report)
    return rules.replace(escalate=Escalation(after=after, add=_added(escalate.add, rules, report)))


def _delay(text: str, rules: ApprovalRules, path: DataPath, report: Report) -> float:
    try:
        seconds = parse_duration(text) / 1e9
    except ValueError:
        report(path, f'must be a time since the ask opened, such as "90m" or "1d", not {quoted(text)}')
        return 0
    if seconds <= 0:
        report(path, f'must be above zero, such as "1d", not {quoted(text)}')
    elif rules.expires is not None and seconds >= rules.expires:
        report(path, f"is {quoted(text)}, when the ask has expired; shorten it, or give the ask longer")
    return seconds


def _added(names: tuple[str, ...], rules: ApprovalRules, report: Report) -> tuple[str, ...]:
    if not 1 <= len(names) <= limits.APPROVERS:
        report(("escalate", "add"), f'must list 1 to {limits.APPROVERS} names, as in ["dana"]')
        return ()
    known = set(map(approver_key, rules.approvers))
    for index, name in enumerate(names):
        path, person = ("escalate", "add", index), approver_key(name)
        if not person or len(name) > limits.NAME_CHARS or not name.isprintable() or "{{" in name:
            report(path, f"must be a name of 1 to {limits.NAME_CHARS} visible characters, and is not a template")
        elif person in known:
            report(path, f"is {quoted(name)}, who is named already; remove it, or add someone else")
        known.add(person)
    return tuple(name.strip() for name in names)
