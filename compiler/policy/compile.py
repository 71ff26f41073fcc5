"""Compiles `policy.json` into a `Policy`. Any mistake that could silently weaken the policy is an error."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from ...schemas import limits
from ...schemas.base import Section
from ...schemas.errors import Finding, InvalidChainError
from ...schemas.formats.policy import (
    COMMENT_KEY,
    Action,
    Condition,
    Op,
    Policy,
    Rule,
    WrittenCondition,
    WrittenPolicy,
    WrittenRule,
    canonical_provider,
)
from ...schemas.plan import ApprovalRules
from ...schemas.text import approver_key
from ..findings import Findings, TooManyFindingsError, listed, quoted, shortened
from ..reminders import with_reminders
from ..section_reader import SectionReader, is_intact, report_ambiguities
from ..source.document import read_document
from ..source.positions import DataPath
from .conditions import COMPARISONS, to_decimal
from .patterns import GlobError, canonical_host, check_glob

_SECTION_NAMES = {WrittenPolicy: "at the top level", WrittenRule: "in a rule", WrittenCondition: "in a condition"}
_ITEM_NAMES = {'"rules"': "rule", '"when"': "condition"}
_APPROVAL_KEYS = ("timeout_s", "on_timeout", "approvers", "quorum", "authenticated", "remind", "escalate")
_NOT_IN_A_NAME = re.compile(r"[*?,|{}\[\]!]")


@dataclass(frozen=True)
class CompiledPolicy:
    """The result of compiling a policy file."""

    policy: Policy | None
    """`None` if any finding is an error."""
    findings: tuple[Finding, ...]

    def require(self) -> Policy:
        """Return the policy, or raise `InvalidChainError` with all findings."""
        if self.policy is None:
            raise InvalidChainError(self.findings)
        return self.policy


def compile_policy(path: Path, *, strict: bool = False) -> CompiledPolicy:
    """Compile a policy file. `strict` makes every warning an error."""
    try:
        findings = Findings(read_document(path), strict=strict)
    except InvalidChainError as error:
        return CompiledPolicy(None, error.findings)
    policy = None
    with suppress(TooManyFindingsError):
        policy = _PolicyReader(findings).read_policy()
    return CompiledPolicy(findings.if_valid(policy), findings.all)


class _PolicyReader(SectionReader):
    """Checks and converts a policy in one pass. Its models skip validation, and are discarded after any error."""

    outline = 'with "rules"'

    def read_policy(self) -> Policy:
        report_ambiguities(self.findings, COMMENT_KEY)
        written = self.read(WrittenPolicy, self.document.data, ()) or WrittenPolicy.model_construct()
        if written.version not in (0, 1):
            self._error("bad_version", ("version",), f"is {written.version}, and this release reads version 1")
        for key in ("compute", "trusted_binaries"):
            if getattr(written, key):
                self.findings.warn("no_effect", (key,), f'"{key}" is for contenox; its limits are not enforced here')
        default = self._choice(written.default_action or "approve", get_args(Action), ("default_action",))
        rules = tuple(self._rule(rule, ("rules", index)) for index, rule in enumerate(written.rules))
        if not self.findings.has_errors:
            self._warn_of_shadowed_rules(rules)
        return Policy.model_construct(version=1, default_action=default, rules=rules)

    def describe(self, path: DataPath) -> str:
        """Return a name such as `"op" of condition 1 of rule 2`."""
        parts: list[str] = []
        for step in path:
            if isinstance(step, str):
                parts.append(quoted(step))
            elif parts and parts[-1] in _ITEM_NAMES:
                parts[-1] = f"{_ITEM_NAMES[parts[-1]]} {step + 1}"
            else:
                parts.append(f"item {step + 1}")
        return shortened(" of ".join(reversed(parts)), 200) or "a policy"

    def unknown_key(self, section: type[Section], key: str, path: DataPath) -> None:
        if COMMENT_KEY.match(key) or (key == "$schema" and not path):
            return
        belongs = next((where for other, where in _SECTION_NAMES.items() if key in other.model_fields), None)
        nearest = self.findings.nearest(key, section.model_fields)
        advice = f"did you mean {quoted(nearest)}?" if nearest else f"it belongs {belongs}" if belongs else "remove it"
        message = f"unknown key {quoted(key)} in {self.describe(path)}; {advice}"
        # An unknown top-level key is harmless, unless it may be a misspelt one or may hold rules under another name.
        if path or nearest or belongs or isinstance(self.document.data[key], list) or "rules" not in self.document.data:
            self.findings.error("unknown_key", self.document.locate((*path, key), key=True) or path, message)
        else:
            self.findings.warn("unknown_key", (key,), message)

    def _rule(self, written: WrittenRule, path: DataPath) -> Rule:
        provider, tool = self._name(written.tools, (*path, "tools")), self._name(written.tool, (*path, "tool"))
        if "." in provider and not tool:
            head, _, tail = provider.partition(".")
            fix = f'write "tools": {quoted(head)}, "tool": {quoted(tail)}'
            self._error("bad_name", (*path, "tools"), f"names a provider alone; {fix}")
        if provider and tool.startswith(f"{provider}."):
            self._error("bad_name", (*path, "tool"), f"takes no provider; write {quoted(tool[len(provider) + 1 :])}")
        action = self._choice(written.action, get_args(Action), (*path, "action"))
        if action in ("allow", "deny"):
            for key in _APPROVAL_KEYS:
                if getattr(written, key) != WrittenRule.model_fields[key].default:
                    problem = f'needs the action "approve", since "{action}" asks no one; change one or the other'
                    self._error("not_an_approval", (*path, key), problem)
        return Rule.model_construct(
            provider=canonical_provider(provider),
            tool=tool,
            when=tuple(self._condition(each, (*path, "when", index)) for index, each in enumerate(written.when)),
            action=action,
            gate=self._approval_rules(written, path),
        )

    def _name(self, name: str, path: DataPath) -> str:
        if name == "*":
            return ""
        if _NOT_IN_A_NAME.search(name) or _has_hidden_characters(name):
            problem = f'is {quoted(name)}, which names nothing; give one exact name or "*", and a rule to each name'
            self._error("bad_name", path, problem)
        return name

    def _approval_rules(self, written: WrittenRule, path: DataPath) -> ApprovalRules:
        seconds = written.timeout_s
        if not -1 <= seconds <= limits.ASK_SECONDS:
            fix = f"give up to {limits.ASK_SECONDS} seconds (seven days), or -1 for no deadline"
            self._error("bad_timeout", (*path, "timeout_s"), f"is {seconds}; {fix}")
        if written.on_timeout not in ("", "deny", "approve"):
            problem = f'cannot be {quoted(written.on_timeout)}: an ask that expires always denies; write "deny"'
            self._error("bad_timeout", (*path, "on_timeout"), problem)
        elif written.on_timeout and seconds == -1:
            self._error("bad_timeout", (*path, "on_timeout"), 'never applies, since "timeout_s" is -1; remove one')
        approvers = self._approvers(written, (*path, "approvers"))
        if not 1 <= written.quorum <= limits.QUORUM:
            self._error("bad_quorum", (*path, "quorum"), f"is {written.quorum}; give 1 to {limits.QUORUM}")
        elif approvers and written.quorum > len(approvers):
            problem = f"is {written.quorum}, above the number of different approvers ({len(approvers)}); name more"
            self._error("bad_quorum", (*path, "quorum"), problem)
        expires = None if seconds == -1 else float(seconds or limits.ASK_SECONDS)
        rules = ApprovalRules(
            approvers=approvers, quorum=written.quorum, authenticated=written.authenticated, expires=expires
        )
        return with_reminders(
            rules, written.remind, written.escalate, lambda at, why: self._error("bad_reminder", (*path, *at), why)
        )

    def _approvers(self, written: WrittenRule, path: DataPath) -> tuple[str, ...]:
        if "approvers" in written.model_fields_set and not written.approvers:
            self._error("bad_approvers", path, "is empty; name someone, or remove it to let anyone answer")
        if len(written.approvers) > limits.APPROVERS:
            self._error("bad_approvers", path, f"may hold up to {limits.APPROVERS} names; remove some")
        distinct: dict[str, str] = {}
        for index, name in enumerate(written.approvers):
            if not approver_key(name) or len(name) > limits.NAME_CHARS or not name.isprintable():
                problem = f"must be a name of 1 to {limits.NAME_CHARS} visible characters"
                self._error("bad_approvers", (*path, index), problem)
            distinct.setdefault(approver_key(name), name.strip())
        return tuple(distinct.values())

    def _condition(self, written: WrittenCondition, path: DataPath) -> Condition:
        if not written.key or _has_hidden_characters(written.key):
            self._error("bad_name", (*path, "key"), "must be the exact name of an argument")
        op = self._choice(written.op, get_args(Op), (*path, "op"))
        values = self._operands(op, written.value, (*path, "value")) if op else ()
        return Condition.model_construct(key=written.key, op=op, values=values)

    def _operands(self, op: str, value: Any, path: DataPath) -> tuple[str, ...]:
        """Return a condition's `value` as the strings that its operator tests against."""
        if op == "no_command_substitution":
            if value in (False, "false"):
                self._error("bad_value", path, "cannot turn this test around: it holds if there is a substitution")
            return ()
        if op in COMPARISONS:
            if (bound := to_decimal(value)) is None:
                self._error("bad_value", path, f'must be a number for "{op}", such as 1000 or 0.5')
            return (str(bound),)
        if op == "eq" and isinstance(value, str | int | float):
            return (value if isinstance(value, str) else json.dumps(value),)
        if not isinstance(value, str) or not value.strip():
            several = {"eq": "give each a rule", "glob": 'write "{a,b}"'}.get(op, 'write "a,b"')
            self._error("bad_value", path, f'must be text for "{op}"; for several, {several}')
            return ()
        if op == "glob":
            try:
                check_glob(value)
            except GlobError as error:
                self._error("bad_glob", path, f"is no valid pattern: {error}")
            return (value,)
        entries = [" ".join(entry.split()) for entry in value.split(",") if entry.strip()]
        if not entries:
            self._error("bad_value", path, 'lists nothing; write "a,b"')
        return tuple(self._host_or_command(op, entry, path) for entry in entries)

    def _host_or_command(self, op: str, entry: str, path: DataPath) -> str:
        if op == "host":
            if host := canonical_host(entry):
                return host
            fix = 'write a bare host such as "example.com", which covers its subdomains and every port'
        elif op == "command_prefix_allowlist":
            if entry.isprintable() and not re.search(r"[;&|<>()`$*]", entry):
                return entry
            fix = 'write the first words of a plain command, such as "git status"'
        elif entry.isprintable() and not re.search(r"[\s/;&|*?]", entry):
            return entry
        else:
            fix = 'write base names such as "rm,dd"; "command_prefix_allowlist" takes several words'
        self._error("bad_value", path, f"lists {quoted(entry)}, which would never match; {fix}")
        return entry

    def _warn_of_shadowed_rules(self, rules: tuple[Rule, ...]) -> None:
        unconditional: dict[tuple[str, str], int] = {}
        for index, rule in enumerate(rules):
            scopes = {(provider, tool) for provider in ("", rule.provider) for tool in ("", rule.tool)}
            if earlier := [unconditional[scope] for scope in scopes if scope in unconditional]:
                message = f"rule {index + 1} never applies: rule {min(earlier) + 1} takes all its calls; move it up"
                self.findings.warn("shadowed_rule", ("rules", index), message)
            elif not rule.when:
                unconditional[rule.provider, rule.tool] = index

    def _choice(self, word: str, choices: Collection[str], path: DataPath) -> Any:
        """Return the word if it is one of the choices. Otherwise report it and return `None`."""
        if word in choices:
            return word
        advice = f"use {listed(map(quoted, choices))}"
        if word:
            self._error("bad_choice", path, f"cannot be {quoted(word)}; {self.findings.suggest(word, choices, advice)}")
        else:
            self._error("missing", path, f"is missing; {advice}")
        return None

    def _error(self, kind: str, path: DataPath, problem: str) -> None:
        # A value of the wrong type has been reported already.
        if is_intact(path, self.malformed):
            self.findings.error(kind, path, f"{self.describe(path)} {problem}")


def _has_hidden_characters(name: str) -> bool:
    return name != name.strip() or not name.isprintable()
