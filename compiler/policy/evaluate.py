"""What a policy says about one tool call.

The first rule that surely fits decides. A rule that only may fit never allows; if it denies or asks, that counts, and
the later rules are heard too, so that a muddled argument cannot buy an easier approval than a clear one would get.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...schemas.formats.policy import BROWSE, FILE_NAME, FILES, SHELL, WEB, Action, Policy, Rule, canonical_provider
from ...schemas.plan import ApprovalRules
from .conditions import COMPARISONS, NO, YES, Arguments, Outcome, Truth


@dataclass(frozen=True)
class PolicyDecision:
    action: Action
    gate: ApprovalRules
    """Who may answer, and until when, if the action is `approve`."""
    why: str


def decide(
    policy: Policy | None, provider: str, tool: str, given: Any, args: Mapping[str, str], *, gated: bool = False
) -> PolicyDecision:
    """`given` is the call's input as plain JSON data. Never raises, and takes time linear in the arguments."""
    if policy is None:
        return PolicyDecision("approve" if gated else "allow", ApprovalRules(), f"the default without a {FILE_NAME}")
    arguments = Arguments(call_arguments(provider, tool, given, args))
    asks: list[PolicyDecision] = []
    for number, rule in enumerate(policy.rules, 1):
        truth, cause = _fit(rule, arguments) if rule.covers(provider, tool) else NO
        if truth is Truth.NO or (truth is Truth.MAYBE and rule.action == "allow"):
            continue
        why = f"rule {number} of {FILE_NAME}" + (f" ({cause})" if cause else "")
        if rule.action == "deny" or (truth is Truth.YES and not asks):
            return PolicyDecision(rule.action, rule.gate, why)
        if truth is not Truth.YES or rule.action == "approve":
            asks.append(PolicyDecision("approve", rule.gate, why if cause else f"{why}, after {asks[0].why}"))
        if truth is Truth.YES:
            break
    if asks:
        return max(asks, key=lambda ask: _strictness(ask.gate))
    return PolicyDecision(policy.default_action, ApprovalRules(), f"the default action of {FILE_NAME}")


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


def call_arguments(provider: str, tool: str, given: Any, args: Mapping[str, str]) -> dict[str, Any]:
    """The call's input, as plain JSON data, merged with the task's fixed arguments."""
    provider = canonical_provider(provider)
    # Models write null for an argument that they mean to leave out.
    own = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    implied: dict[str, Any] = {"path": "."} if provider == BROWSE else {}
    if isinstance(given, str):
        implied["stdin"] = given
        if name := _text_parameter(provider, tool):
            implied[name] = given
    return {**implied, **own, **args}


def inherit_tool_options(
    own: Mapping[str, dict[str, str]], offering: Mapping[str, dict[str, str]]
) -> dict[str, dict[str, str]]:
    """Add the built-in providers' keys of the chat that offered the tools, so that its restrictions hold."""
    policies = dict(own)
    for name, keys in offering.items():
        if canonical_provider(name) in (FILES, BROWSE, SHELL, WEB):
            spelling = next((each for each in own if canonical_provider(each) == canonical_provider(name)), name)
            policies[spelling] = keys | policies.get(spelling, {})
    return policies


def provider_options(
    policies: Mapping[str, Mapping[str, str]], provider: str, policy: Policy | None
) -> Mapping[str, str]:
    """A provider's part of a task's `tools_policies`.

    The web tools also get the run's policy, under its file's name: a redirect leads to a URL that no rule has seen.
    """
    own = policies.get(provider, {})
    if provider == BROWSE:
        # What may not be read may not be searched either.
        return {**policies.get(FILES, {}), **own}
    if canonical_provider(provider) != WEB:
        return own
    keys = {
        key: text for name, entry in policies.items() if canonical_provider(name) == WEB for key, text in entry.items()
    }
    keys |= own
    keys.pop(FILE_NAME, None)
    return keys if policy is None else keys | {FILE_NAME: policy.model_dump_json()}


def _text_parameter(provider: str, tool: str) -> str | None:
    """The argument that a text input supplies, unless the task fixes it."""
    if provider == WEB:
        return None if tool in ("web_get", "web_head") else "body"
    if provider == FILES:
        return "content" if tool == "write_file" else None
    return "command" if provider == SHELL else None
