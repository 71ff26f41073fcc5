"""Decides whether a policy allows a tool call, denies it or requires approval.

The first rule that certainly matches decides. A rule that only may match never allows a call. If it denies or asks,
that counts, and the later rules are evaluated too, so that an ambiguous argument cannot get an easier approval than a
clear one.

The policy and the built-in tools both get a call's arguments from this module, so they cannot read a call differently.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...schemas.formats.policy import BROWSE, FILE_NAME, FILES, SHELL, WEB, Action, Policy, Rule, canonical_provider
from ...schemas.plan import ApprovalRules
from .conditions import COMPARISONS, NO, YES, ConditionTester, Match, MatchResult


@dataclass(frozen=True)
class PolicyDecision:
    """What a policy says about one call."""

    action: Action
    gate: ApprovalRules
    """Who may answer, and until when, if the action is `approve`."""
    why: str
    """Names the rule or default that decided."""


def decide(
    policy: Policy | None, provider: str, tool: str, given: Any, args: Mapping[str, str], *, gated: bool = False
) -> PolicyDecision:
    """Return the decision on a call with the JSON input `given` and the task's fixed `args`.

    Without a policy, a `gated` tool needs approval and any other is allowed. This never raises, and takes time linear
    in the size of the arguments.
    """
    if policy is None:
        return PolicyDecision("approve" if gated else "allow", ApprovalRules(), f"the default without a {FILE_NAME}")
    tester = ConditionTester(call_arguments(provider, tool, given, args))
    asks: list[PolicyDecision] = []
    for number, rule in enumerate(policy.rules, 1):
        match, reason = _match_rule(rule, tester) if rule.covers(provider, tool) else NO
        if match is Match.NO or (match is Match.MAYBE and rule.action == "allow"):
            continue
        why = f"rule {number} of {FILE_NAME}" + (f" ({reason})" if reason else "")
        if rule.action == "deny" or (match is Match.YES and not asks):
            return PolicyDecision(rule.action, rule.gate, why)
        if match is not Match.YES or rule.action == "approve":
            asks.append(PolicyDecision("approve", rule.gate, why if reason else f"{why}, after {asks[0].why}"))
        if match is Match.YES:
            break
    if asks:
        return max(asks, key=lambda ask: _strictness(ask.gate))
    return PolicyDecision(policy.default_action, ApprovalRules(), f"the default action of {FILE_NAME}")


def may_refuse(policy: Policy | None, provider: str, tool: str, args: Mapping[str, str]) -> bool:
    """Return whether any call of this tool with these fixed arguments could be denied or need approval."""
    if policy is None:
        return False
    tester = ConditionTester(args)
    for rule in policy.rules:
        if not rule.covers(provider, tool):
            continue
        # A condition on a command line also reads arguments other than its key, which the input may supply.
        unknown = [each for each in rule.when if each.key not in args or "command" in each.op]
        known = [tester.test(each).match for each in rule.when if each not in unknown]
        if Match.NO in known or (Match.MAYBE in known and rule.action == "allow"):
            continue
        if rule.action != "allow" or Match.NOT_A_NUMBER in known or any(each.op in COMPARISONS for each in unknown):
            return True
        if not unknown:
            return False
    return policy.default_action != "allow"


def call_arguments(provider: str, tool: str, given: Any, args: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments that a tool receives: the call's JSON input, overridden by the task's fixed `args`."""
    provider = canonical_provider(provider)
    # Models write null for an argument that they mean to leave out.
    explicit = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    implied: dict[str, Any] = {"path": "."} if provider == BROWSE else {}
    if isinstance(given, str):
        implied["stdin"] = given
        if name := _text_parameter(provider, tool):
            implied[name] = given
    return {**implied, **explicit, **args}


def inherit_tool_options(
    own: Mapping[str, dict[str, str]], inherited: Mapping[str, dict[str, str]]
) -> dict[str, dict[str, str]]:
    """Return a task's `tools_policies`, plus the built-in providers' options of the chat task that offered the tools.

    The chat task's restrictions then also hold in the task that executes its tool calls.
    """
    merged = dict(own)
    for name, options in inherited.items():
        if canonical_provider(name) in (FILES, BROWSE, SHELL, WEB):
            own_name = next((each for each in own if canonical_provider(each) == canonical_provider(name)), name)
            merged[own_name] = options | merged.get(own_name, {})
    return merged


def provider_options(
    tools_policies: Mapping[str, Mapping[str, str]], provider: str, policy: Policy | None
) -> Mapping[str, str]:
    """Return one provider's part of a task's `tools_policies`.

    The web tools also get the run's policy, under its file name, because a redirect leads to a URL that no rule saw.
    """
    own = tools_policies.get(provider, {})
    if provider == BROWSE:
        # What may not be read may not be searched either.
        return {**tools_policies.get(FILES, {}), **own}
    if canonical_provider(provider) != WEB:
        return own
    options: dict[str, str] = {}
    for each in (*(entry for name, entry in tools_policies.items() if canonical_provider(name) == WEB), own):
        options |= each
    options.pop(FILE_NAME, None)
    return options if policy is None else options | {FILE_NAME: policy.model_dump_json()}


def _match_rule(rule: Rule, tester: ConditionTester) -> MatchResult:
    weakest = YES
    for condition in rule.when:
        weakest = min(weakest, tester.test(condition), key=lambda result: result.match)
        if weakest.match is Match.NO:
            break
    return weakest


def _strictness(rules: ApprovalRules) -> tuple[bool, int, bool, int, bool]:
    return rules.authenticated, rules.quorum, bool(rules.approvers), -len(rules.approvers), rules != ApprovalRules()


def _text_parameter(provider: str, tool: str) -> str | None:
    """Return the parameter of a built-in tool that a text input fills."""
    if provider == WEB:
        return None if tool in ("web_get", "web_head") else "body"
    if provider == FILES:
        return "content" if tool == "write_file" else None
    return "command" if provider == SHELL else None
