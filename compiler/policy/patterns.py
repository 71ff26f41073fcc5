"""Path patterns, translated for RE2, which matches in linear time."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from ipaddress import IPv6Address, ip_address
from typing import Any

PATTERN_CHARS = 4_096
ALTERNATIVES = 1_024

_BRACE_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|(?<![^/])\*\*+/|/\*\*+\Z|\*+|.", re.DOTALL)
_MEMBER = re.compile(r"(\\.|.)(?:-(\\.|.))?", re.DOTALL)


class GlobError(ValueError):
    """The message says what is wrong with the pattern and what to do."""


def cleaned(path: str) -> str:
    """The path without `.`, `..` and doubled slashes, as far as its text tells."""
    # Some releases of Python cut a path short at a NUL.
    return posixpath.normpath(path.replace("\0", "\ufffd")).replace("//", "/", 1)


def check_glob(pattern: str) -> None:
    """Raises `GlobError`."""
    for any_case in (False, True):
        _compiled(pattern, any_case)


def glob_matches(pattern: str, path: str, *, any_case: bool = False) -> bool:
    return _compiled(pattern, any_case).fullmatch(path.encode(errors="replace")) is not None


@lru_cache(maxsize=1024)
def _compiled(pattern: str, any_case: bool) -> Any:
    import re2  # Slow to import, and many policies do without it.

    if len(pattern) > PATTERN_CHARS:
        raise GlobError(f"it is longer than {PATTERN_CHARS:,} characters; split the rule")
    options = re2.Options()
    options.log_errors = False
    options.dot_nl = True
    options.case_sensitive = not any_case
    expression = "|".join("".join(map(_translated, _TOKEN.findall(cleaned(one)))) for one in _alternatives(pattern))
    try:
        return re2.compile(expression.encode(), options)
    except re2.error:
        raise GlobError("it is too complex; split the rule") from None


def _alternatives(pattern: str) -> list[str]:
    """The pattern with its braces multiplied out, since each alternative is cleaned as a path of its own."""
    current = [""]
    groups: list[tuple[list[str], list[str]]] = []
    for token in _BRACE_TOKEN.findall(pattern):
        if token == "{":
            groups.append((current, []))
            current = [""]
        elif token == "," and groups:
            groups[-1][1].extend(current)
            current = [""]
        elif token == "}":
            if not groups:
                raise GlobError('a "}" has no "{"; write "[}]" for the character itself')
            heads, tails = groups.pop()
            if len(heads) * (len(tails) + len(current)) > ALTERNATIVES:
                raise GlobError(f"its braces make more than {ALTERNATIVES:,} patterns; split the rule")
            current = [head + tail for head in heads for tail in tails + current]
        else:
            current = [head + token for head in current]
    if groups:
        raise GlobError('a "{" is never closed; add "}"')
    return current


def _translated(token: str) -> str:
    if token == "[":
        raise GlobError('a "[" is never closed; add "]", or write "[[]" for the character itself')
    if token == "\\" or (token[0] == "\\" and token[1].isalnum()):
        raise GlobError('a backslash only escapes punctuation; separate folders with "/"')
    if token[0] == "[":
        return _class(token[1:-1])
    if "**" in token:
        return "(?:/.*)?" if token[0] == "/" else "(?:.*/)?" if token[-1] == "/" else ".*"
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or _literal(token)


def _class(body: str) -> str:
    negated = body.startswith(("^", "!"))
    ranges = [(low[-1], (high or low)[-1]) for low, high in _MEMBER.findall(body[negated:])]
    if not ranges or any(low > high for low, high in ranges):
        raise GlobError('a "[...]" is empty or has a range that runs backwards; write it like "[a-z]"')
    return f"[{'^/' if negated else ''}{''.join(f'{_literal(low)}-{_literal(high)}' for low, high in ranges)}]"


def _literal(token: str) -> str:
    return f"\\x{{{ord(token[-1]):x}}}"


_HOST_CHARS = 254
_LABEL_CHARS = 63
_URL = re.compile(
    r"[A-Za-z][A-Za-z0-9+.-]*+://(?:[^/?#@\\\s]*+@)?+(\[[0-9A-Fa-f:.]++\]|[^/?#@:\[\]]++)(?::[0-9]*+)?+(?:[/?#]|\Z)"
)
_NAME = re.compile(r"[a-z0-9_-]++(?:\.[a-z0-9_-]++)*+")
# Resolvers take 2130706433, 0x7f.1 and 0177.0.0.1 for addresses, and not all for the same one.
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")
# The two editions of IDNA send names with these characters to different hosts.
_DISPUTED = frozenset("\u00df\u1e9e\u03c2\u200c\u200d")


def host_of(url: str) -> str | None:
    """`None` if this is no absolute URL, or its host is open to doubt."""
    found = _URL.match(url.strip())
    return canonical_host(found[1]) if found else None


def canonical_host(host: str) -> str | None:
    """An address in its usual form, or a name in lower-case ASCII with no final dot."""
    if len(host) > _HOST_CHARS or "%" in host or not _DISPUTED.isdisjoint(host):
        return None
    return _respelt(host)


@lru_cache(maxsize=2048)
def _respelt(host: str) -> str | None:
    """Cached, since IDNA is slow and each rule asks again."""
    with suppress(ValueError):
        address = ip_address(host.removeprefix("[").removesuffix("]"))
        return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
    if max(map(len, host.split("."))) > _LABEL_CHARS:
        return None
    try:
        name = host.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        return None
    return name if _NAME.fullmatch(name) and not _NUMERIC_LABEL.fullmatch(name.rpartition(".")[2]) else None


def is_under(host: str, listed: str) -> bool:
    return host == listed or host.endswith(f".{listed}")


_SUBSTITUTIONS = ("$(", "`", "<(", ">(", "$[", "${}", "${ ", "${|")
_SHELL_SYNTAX = re.compile(r"[;&|<>()`$]")
_SHELL_TOKEN = re.compile(r"[;&|()`\n\r]|[<>]|[^\s;&|()`<>]+")
_SEPARATORS = frozenset(";&|()`\n\r")
_SIMPLE_WORD = re.compile(r"[\w./+:@~-]+|\[\[?")
_COMPUTED = re.compile(r"[$`*?]|\[[^\[]|\{[^}]")
_UNQUOTE = str.maketrans("", "", "'\"\\")
_FIND_ACTIONS = frozenset({"-exec", "-execdir", "-ok", "-okdir"})
_LAUNCHERS = frozenset(
    """
    . ash bash builtin busybox case chroot chrt cmd command coproc csh dash do doas elif else env eval exec fish flock
    if ionice ksh nice nohup nsenter parallel pkexec powershell pwsh runuser script setsid sh source ssh stdbuf strace
    su sudo taskset tcsh then time timeout trap unshare until watch while xargs zsh
    """.split()  # noqa: SIM905
)


def has_substitution(text: str) -> bool:
    return any(mark in text for mark in _SUBSTITUTIONS) or ("\\\n" in text and "(" in text)


def program_name(word: str) -> str:
    """A program's base name, in one spelling for the systems that ignore case."""
    return word.rpartition("/")[2].casefold().removesuffix(".exe")


def is_launcher(word: str) -> bool:
    """Whether this program's job is to run another, as that of `env` is."""
    return program_name(word) in _LAUNCHERS


@dataclass(frozen=True)
class CommandLine:
    text: str
    arguments: tuple[str, ...] = ()
    """Words that follow the text, already split."""
    stdin: str = ""
    through_shell: bool = False

    def surely_starts_with(self, prefix: Sequence[str]) -> bool:
        """Whether this is one command, free of shell syntax, that begins with exactly these words."""
        return self._plain_words[: len(prefix)] == list(prefix)

    def may_run(self, prefix: Sequence[str]) -> bool:
        """Whether any command in the line might be this one, by whatever path and with options between its words."""
        words, starts = self._wide_reading
        places = starts.get(program_name(prefix[0]))
        if not places:
            return False
        after = words[min(places) + 1 :]
        remaining = iter(after)
        return all(word in remaining for word in prefix[1:]) or any("$" in word or word == "`" for word in after)

    @cached_property
    def computes_a_program(self) -> bool:
        """Whether a shell would work out a program's name as it runs, as from `$X` or `/bin/r?`."""
        words, starts = self._wide_reading
        return any(_COMPUTED.search(words[at]) for at in set().union(*starts.values()))

    @cached_property
    def _whole(self) -> str:
        return " ".join((self.text, *self.arguments))

    @cached_property
    def _plain_words(self) -> list[str]:
        if self.through_shell or _SHELL_SYNTAX.search(self._whole) or not self._whole.replace("\t", " ").isprintable():
            return []
        return [*self.text.split(), *self.arguments]

    @cached_property
    def _wide_reading(self) -> tuple[list[str], dict[str, list[int]]]:
        """The words without their quotes, and for each name the places where it might be the program."""
        tokens = _SHELL_TOKEN.findall(self._whole.replace("\\\n", ""))
        places = []
        for at, token in enumerate(tokens):
            is_first = (at == 0 or tokens[at - 1] in _SEPARATORS) and (token == "`" or token not in _SEPARATORS)
            if token in _FIND_ACTIONS or (is_first and (_hides_the_program(token) or "`" in tokens[at + 1 : at + 2])):
                tokens += _SHELL_TOKEN.findall(self.stdin)
                places += range(at, len(tokens))
                break
            if is_first:
                places.append(at)
        words = [token.translate(_UNQUOTE) for token in tokens]
        starts: dict[str, list[int]] = {}
        for at in places:
            for name in {program_name(words[at]), program_name(tokens[at].replace("\\", "/").translate(_UNQUOTE))}:
                starts.setdefault(name, []).append(at)
        if tokens and self.text.startswith(("/", ".")):
            # Without a shell, the whole text may be the path of a program, spaces and all.
            starts.setdefault(program_name(self.text), []).append(0)
        return words, starts


def _hides_the_program(first_word: str) -> bool:
    """After `sudo`, an assignment, a redirection or a quote, any later word might be the program."""
    return not _SIMPLE_WORD.fullmatch(first_word) or first_word.isdigit() or is_launcher(first_word)
