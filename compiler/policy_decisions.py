"""What a policy says about one tool call.

The first rule that surely fits decides. A rule that only may fit never allows; if it denies or asks, that counts, and
the later rules are heard too, so that a muddled argument cannot buy an easier approval than a clear one would get.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..schemas.formats.policy import FILE_NAME, Action, Policy, Rule
from ..schemas.plan import ApprovalRules
from .policy_arguments import arguments_of
from .policy_conditions import COMPARISONS, NO, YES, Arguments, Outcome, Truth


@dataclass(frozen=True)
class Decision:
    action: Action
    gate: ApprovalRules
    """Who may answer, and until when, if the action is `approve`."""
    why: str


def decide(
    policy: Policy | None, provider: str, tool: str, given: Any, args: Mapping[str, str], *, gated: bool = False
) -> Decision:
    """`given` is the call's input as plain JSON data. Never raises, and takes time linear in the arguments."""
    if policy is None:
        return Decision("approve" if gated else "allow", ApprovalRules(), f"the default without a {FILE_NAME}")
    arguments = Arguments(arguments_of(provider, tool, given, args))
    asks: list[Decision] = []
    for number, rule in enumerate(policy.rules, 1):
        truth, cause = _fit(rule, arguments) if rule.covers(provider, tool) else NO
        if truth is Truth.NO or (truth is Truth.MAYBE and rule.action == "allow"):
            continue
        why = f"rule {number} of {FILE_NAME}" + (f" ({cause})" if cause else "")
        if rule.action == "deny" or (truth is Truth.YES and not asks):
            return Decision(rule.action, rule.gate, why)
        if truth is not Truth.YES or rule.action == "approve":
            asks.append(Decision("approve", rule.gate, why if cause else f"{why}, after {asks[0].why}"))
        if truth is Truth.YES:
            break
    if asks:
        return max(asks, key=lambda ask: _strictness(ask.gate))
    return Decision(policy.default_action, ApprovalRules(), f"the default action of {FILE_NAME}")


def may_refuse(policy: Policy | None, provider: str, tool: str, args: Mapping[str, str]) -> bool:
    """Whether some call of this tool, with these fixed arguments, could be denied or need approval."""
    if policy is None:
        return False
    arguments = Arguments(args)
    for rule in policy.rules:
        if not rule.covers(provider, tool):
            continue
        # A test of a command line also reads arguments other than its key, which the input may supply.
        known = [arguments.test(one).truth for one in rule.when if one.key in args and "command" not in one.op]
        unknown = [one for one in rule.when if one.key not in args or "command" in one.op]
        if Truth.NO in known or (Truth.MAYBE in known and rule.action == "allow"):
            continue
        if rule.action != "allow" or Truth.NO_NUMBER in known or any(one.op in COMPARISONS for one in unknown):
            return True
        if not unknown:
            return False
    return policy.default_action != "allow"


def _fit(rule: Rule, arguments: Arguments) -> Outcome:
    least = YES
    for condition in rule.when:
        least = min(least, arguments.test(condition), key=lambda outcome: outcome.truth)
        if least.truth is Truth.NO:
            break
    return least


def _strictness(gate: ApprovalRules) -> tuple[bool, int, bool, int, bool]:
    return gate.authenticated, gate.quorum, bool(gate.approvers), -len(gate.approvers), gate != ApprovalRules()
