"""What a tool is given for one call. The policy and the built-in tools both read it here, so they cannot disagree."""

from collections.abc import Mapping
from typing import Any

from ..schemas.formats.policy import BROWSE, FILE_NAME, FILES, SHELL, WEB, Policy, provider_named


def arguments_of(provider: str, tool: str, given: Any, args: Mapping[str, str]) -> dict[str, Any]:
    """The call's input, as plain JSON data, merged with the task's fixed arguments."""
    provider = provider_named(provider)
    # Models write null for an argument that they mean to leave out.
    own = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    implied: dict[str, Any] = {"path": "."} if provider == BROWSE else {}
    if isinstance(given, str):
        implied["stdin"] = given
        if name := _text_parameter(provider, tool):
            implied[name] = given
    return {**implied, **own, **args}


def inherited(own: Mapping[str, dict[str, str]], offering: Mapping[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """Add the built-in providers' keys of the chat that offered the tools, so that its restrictions hold."""
    policies = dict(own)
    for name, keys in offering.items():
        if provider_named(name) in (FILES, BROWSE, SHELL, WEB):
            spelling = next((each for each in own if provider_named(each) == provider_named(name)), name)
            policies[spelling] = keys | policies.get(spelling, {})
    return policies


def keys_of(policies: Mapping[str, Mapping[str, str]], provider: str, policy: Policy | None) -> Mapping[str, str]:
    """A provider's part of a task's `tools_policies`.

    The web tools also get the run's policy, under its file's name: a redirect leads to a URL that no rule has seen.
    """
    own = policies.get(provider, {})
    if provider == BROWSE:
        # What may not be read may not be searched either.
        return {**policies.get(FILES, {}), **own}
    if provider_named(provider) != WEB:
        return own
    keys = {key: text for name, entry in policies.items() if provider_named(name) == WEB for key, text in entry.items()}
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
