"""From `policy.json` to a `Policy`. A policy is a guard, so whatever could weaken it unnoticed is an error."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast, get_args

from ...schemas import limits
from ...schemas.errors import Finding, InvalidChainError
from ...schemas.formats.chain import Section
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
from ..source.document import read_document
from ..source.positions import DataPath
from ..source.reader import SectionReader, is_intact, report_ambiguities
from .conditions import COMPARISONS, number_of
from .patterns import GlobError, canonical_host, check_glob

_HOMES = {WrittenPolicy: "at the top level", WrittenRule: "in a rule", WrittenCondition: "in a condition"}
_GATE_KEYS = ("timeout_s", "on_timeout", "approvers", "quorum", "authenticated")
_NOT_IN_A_NAME = re.compile(r"[*?,|{}\[\]!]")


@dataclass(frozen=True)
class CompiledPolicy:
    policy: Policy | None
    """`None` if any finding is an error."""
    findings: tuple[Finding, ...]

    def require(self) -> Policy:
        """The policy. Raises `InvalidChainError`, with every finding."""
        if self.policy is None:
            raise InvalidChainError(self.findings)
        return self.policy


def compile_policy(path: Path, *, strict: bool = False) -> CompiledPolicy:
    """Compile a policy file. `strict` makes every warning an error."""
    try:
        report = Findings(read_document(path), strict=strict)
    except InvalidChainError as error:
        return CompiledPolicy(None, error.findings)
    policy = None
    with suppress(TooManyFindingsError):
        policy = _PolicyReader(report).policy()
    findings = report.all
    return CompiledPolicy(None if any(finding.severity == "error" for finding in findings) else policy, findings)


class _PolicyReader(SectionReader):
    """Checks and lowers in one pass. What it builds from a faulty part is unvalidated, and is thrown away."""

    outline = 'with "rules"'

    def policy(self) -> Policy:
        report_ambiguities(self._report, COMMENT_KEY)
        written = self.read(WrittenPolicy, self._document.data, ()) or WrittenPolicy.model_construct()
        if written.version not in (0, 1):
            self._error("bad_version", ("version",), f"is {written.version}, and this release reads version 1")
        for key in ("compute", "trusted_binaries"):
            if getattr(written, key):
                self._report.warn("no_effect", (key,), f'"{key}" is for contenox; its limits are not enforced here')
        default = self._choice(written.default_action or "approve", get_args(Action), ("default_action",))
        rules = tuple(self._rule(rule, ("rules", index)) for index, rule in enumerate(written.rules))
        if not self._report.has_errors:
            self._warn_of_shadows(rules)
        return Policy.model_construct(version=1, default_action=default, rules=rules)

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
            for key in _GATE_KEYS:
                if getattr(written, key) != WrittenRule.model_fields[key].default:
                    fault = f'needs the action "approve", since "{action}" asks no one; change one or the other'
                    self._error("not_an_approval", (*path, key), fault)
        return Rule.model_construct(
            provider=canonical_provider(provider),
            tool=tool,
            when=tuple(self._condition(one, (*path, "when", index)) for index, one in enumerate(written.when)),
            action=action,
            gate=self._gate(written, path),
        )

    def _name(self, name: str, path: DataPath) -> str:
        if name == "*":
            return ""
        if _NOT_IN_A_NAME.search(name) or not _is_tidy(name):
            fault = f'is {quoted(name)}, which names nothing; give one exact name or "*", and a rule to each name'
            self._error("bad_name", path, fault)
        return name

    def _gate(self, written: WrittenRule, path: DataPath) -> ApprovalRules:
        seconds = written.timeout_s
        if not -1 <= seconds <= limits.ASK_SECONDS:
            fix = f"give up to {limits.ASK_SECONDS} seconds (seven days), or -1 for no deadline"
            self._error("bad_timeout", (*path, "timeout_s"), f"is {seconds}; {fix}")
        if written.on_timeout not in ("", "deny", "approve"):
            fault = f'cannot be {quoted(written.on_timeout)}: an ask that expires always denies; write "deny"'
            self._error("bad_timeout", (*path, "on_timeout"), fault)
        elif written.on_timeout and seconds == -1:
            self._error("bad_timeout", (*path, "on_timeout"), 'never applies, since "timeout_s" is -1; remove one')
        approvers = self._approvers(written, (*path, "approvers"))
        if not 1 <= written.quorum <= limits.QUORUM:
            self._error("bad_quorum", (*path, "quorum"), f"is {written.quorum}; give 1 to {limits.QUORUM}")
        elif approvers and written.quorum > len(approvers):
            fault = f"is {written.quorum}, above the number of different approvers ({len(approvers)}); name more"
            self._error("bad_quorum", (*path, "quorum"), fault)
        expires = None if seconds == -1 else float(seconds or limits.ASK_SECONDS)
        return ApprovalRules(
            approvers=approvers, quorum=written.quorum, authenticated=written.authenticated, expires=expires
        )

    def _approvers(self, written: WrittenRule, path: DataPath) -> tuple[str, ...]:
        if "approvers" in written.model_fields_set and not written.approvers:
            self._error("bad_approvers", path, "is empty; name someone, or remove it to let anyone answer")
        if len(written.approvers) > limits.APPROVERS:
            self._error("bad_approvers", path, f"may hold up to {limits.APPROVERS} names; remove some")
        people: dict[str, str] = {}
        for index, name in enumerate(written.approvers):
            if not approver_key(name) or len(name) > limits.NAME_CHARS or not name.isprintable():
                fault = f"must be a name of 1 to {limits.NAME_CHARS} visible characters"
                self._error("bad_approvers", (*path, index), fault)
            people.setdefault(approver_key(name), name.strip())
        return tuple(people.values())

    def _condition(self, written: WrittenCondition, path: DataPath) -> Condition:
        if not written.key or not _is_tidy(written.key):
            self._error("bad_name", (*path, "key"), "must be the exact name of an argument")
        op = self._choice(written.op, get_args(Op), (*path, "op"))
        values = self._values(op, written.value, (*path, "value")) if op else ()
        return Condition.model_construct(key=written.key, op=cast("Op", op), values=values)

    def _values(self, op: str, value: Any, path: DataPath) -> tuple[str, ...]:
        if op == "no_command_substitution":
            if value in (False, "false"):
                self._error("bad_value", path, "cannot turn this test around: it holds if there is a substitution")
            return ()
        if op in COMPARISONS:
            if (bound := number_of(value)) is None:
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
        return tuple(self._entry(op, entry, path) for entry in entries)

    def _entry(self, op: str, entry: str, path: DataPath) -> str:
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

    def _warn_of_shadows(self, rules: tuple[Rule, ...]) -> None:
        unconditional: dict[tuple[str, str], int] = {}
        for index, rule in enumerate(rules):
            scopes = {(provider, tool) for provider in ("", rule.provider) for tool in ("", rule.tool)}
            if earlier := [unconditional[scope] for scope in scopes if scope in unconditional]:
                message = f"rule {index + 1} never applies: rule {min(earlier) + 1} takes all its calls; move it up"
                self._report.warn("shadowed_rule", ("rules", index), message)
            elif not rule.when:
                unconditional[rule.provider, rule.tool] = index

    def _choice(self, word: str, choices: Collection[str], path: DataPath) -> Any:
        """The word if it is one of the choices, else `None`."""
        if word in choices:
            return word
        advice = f"use {listed(map(quoted, choices))}"
        if word:
            self._error("bad_choice", path, f"cannot be {quoted(word)}; {self._report.suggest(word, choices, advice)}")
        else:
            self._error("missing", path, f"is missing; {advice}")
        return None

    def _error(self, kind: str, path: DataPath, fault: str) -> None:
        if is_intact(path, self.malformed):
            self._report.error(kind, path, f"{self._describe(path)} {fault}")

    def _describe(self, path: DataPath) -> str:
        """Such as `"op" of condition 1 of rule 2`."""
        parts: list[str] = []
        for step in path:
            if isinstance(step, str):
                parts.append(quoted(step))
            elif parts and parts[-1] in ('"rules"', '"when"'):
                parts[-1] = f"{'rule' if parts[-1] == quoted('rules') else 'condition'} {step + 1}"
            else:
                parts.append(f"item {step + 1}")
        return shortened(" of ".join(reversed(parts)), 200) or "a policy"

    def _unknown_key(self, section: type[Section], key: str, path: DataPath) -> None:
        if COMMENT_KEY.match(key) or (key == "$schema" and not path):
            return
        home = next((place for other, place in _HOMES.items() if key in other.model_fields), None)
        near = self._report.nearest(key, section.model_fields)
        advice = f"did you mean {quoted(near)}?" if near else f"it belongs {home}" if home else "remove it"
        message = f"unknown key {quoted(key)} in {self._describe(path)}; {advice}"
        # At the top level, a stray key is harmless unless it may be a known one, or hold rules under another name.
        if path or near or home or isinstance(self._document.data[key], list) or "rules" not in self._document.data:
            self._report.error("unknown_key", self._document.locate((*path, key), key=True) or path, message)
        else:
            self._report.warn("unknown_key", (key,), message)


def _is_tidy(name: str) -> bool:
    return name == name.strip() and name.isprintable()
