"""Matches paths, hosts and command lines, for policy conditions and for the built-in tools.

The text to match may come from a model, so everything here takes linear time. Globs are translated for RE2.
"""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from ipaddress import IPv6Address, ip_address
from typing import Any

_GLOB_CHARS = 4_096
_GLOB_ALTERNATIVES = 1_024
_BRACE_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_GLOB_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|(?<![^/])\*\*+/|/\*\*+\Z|\*+|.", re.DOTALL)
_CLASS_RANGE = re.compile(r"(\\.|.)(?:-(\\.|.))?", re.DOTALL)


class GlobError(ValueError):
    """A glob is invalid. The message says what is wrong and how to fix it."""


def normalize_path(path: str) -> str:
    """Resolve `.`, `..` and doubled slashes in a path's text, without looking at the file system."""
    # Some releases of Python truncate a path at a NUL.
    return posixpath.normpath(path.replace("\0", "\ufffd")).replace("//", "/", 1)


def check_glob(pattern: str) -> None:
    """Raise `GlobError` if the pattern is invalid."""
    for any_case in (False, True):
        _compile_glob(pattern, any_case)


def glob_matches(pattern: str, path: str, *, any_case: bool = False) -> bool:
    return _compile_glob(pattern, any_case).fullmatch(path.encode(errors="replace")) is not None


@lru_cache(maxsize=1024)
def _compile_glob(pattern: str, any_case: bool) -> Any:
    import re2  # It is slow to import, and many policies have no globs.

    if len(pattern) > _GLOB_CHARS:
        raise GlobError(f"it is longer than {_GLOB_CHARS:,} characters; split the rule")
    options = re2.Options()
    options.log_errors = False
    options.dot_nl = True
    options.case_sensitive = not any_case
    # Braces are expanded first, because each alternative is normalized as a path of its own.
    alternatives = (_GLOB_TOKEN.findall(normalize_path(each)) for each in _expand_braces(pattern))
    expression = "|".join("".join(map(_token_regex, tokens)) for tokens in alternatives)
    try:
        return re2.compile(expression.encode(), options)
    except re2.error:
        raise GlobError("it is too complex; split the rule") from None


def _expand_braces(pattern: str) -> list[str]:
    current = [""]
    open_groups: list[tuple[list[str], list[str]]] = []
    for token in _BRACE_TOKEN.findall(pattern):
        if token == "{":
            open_groups.append((current, []))
            current = [""]
        elif token == "," and open_groups:
            open_groups[-1][1].extend(current)
            current = [""]
        elif token == "}":
            if not open_groups:
                raise GlobError('a "}" has no "{"; write "[}]" for the character itself')
            prefixes, choices = open_groups.pop()
            if len(prefixes) * (len(choices) + len(current)) > _GLOB_ALTERNATIVES:
                raise GlobError(f"its braces make more than {_GLOB_ALTERNATIVES:,} patterns; split the rule")
            current = [prefix + choice for prefix in prefixes for choice in choices + current]
        else:
            current = [prefix + token for prefix in current]
    if open_groups:
        raise GlobError('a "{" is never closed; add "}"')
    return current


def _token_regex(token: str) -> str:
    if token == "[":
        raise GlobError('a "[" is never closed; add "]", or write "[[]" for the character itself')
    if token == "\\" or (token[0] == "\\" and token[1].isalnum()):
        raise GlobError('a backslash only escapes punctuation; separate folders with "/"')
    if token[0] == "[":
        return _class_regex(token[1:-1])
    if "**" in token:
        return "(?:/.*)?" if token[0] == "/" else "(?:.*/)?" if token[-1] == "/" else ".*"
    return {"*": "[^/]*", "?": "[^/]"}.get(token) or _escape(token[-1])


def _class_regex(body: str) -> str:
    negated = body.startswith(("^", "!"))
    ranges = [(low[-1], (high or low)[-1]) for low, high in _CLASS_RANGE.findall(body[negated:])]
    if not ranges or any(low > high for low, high in ranges):
        raise GlobError('a "[...]" is empty or has a range that runs backwards; write it like "[a-z]"')
    return f"[{'^/' if negated else ''}{''.join(f'{_escape(low)}-{_escape(high)}' for low, high in ranges)}]"


def _escape(char: str) -> str:
    return f"\\x{{{ord(char):x}}}"


_HOST_CHARS = 254
_LABEL_CHARS = 63
_URL = re.compile(
    r"[A-Za-z][A-Za-z0-9+.-]*+://(?:[^/?#@\\\s]*+@)?+(\[[0-9A-Fa-f:.]++\]|[^/?#@:\[\]]++)(?::[0-9]*+)?+(?:[/?#]|\Z)"
)
_DOMAIN = re.compile(r"[a-z0-9_-]++(?:\.[a-z0-9_-]++)*+")
# Resolvers take 2130706433, 0x7f.1 and 0177.0.0.1 for IP addresses, but disagree about which.
_NUMERIC_LABEL = re.compile(r"[0-9]+|0x[0-9a-f]*")
# IDNA 2003 and IDNA 2008 map names with these characters to different hosts.
_IDNA_DEVIATIONS = frozenset("\u00df\u1e9e\u03c2\u200c\u200d")


def host_of(url: str) -> str | None:
    """Return an absolute URL's canonical host, or `None` unless every HTTP client would read the same one."""
    found = _URL.match(url.strip())
    return canonical_host(found[1]) if found else None


def canonical_host(host: str) -> str | None:
    """Return an IP address in standard form, or a name in lower-case ASCII with no final dot. `None` if ambiguous."""
    if len(host) > _HOST_CHARS or "%" in host or not _IDNA_DEVIATIONS.isdisjoint(host):
        return None
    return _normalize_host(host)


def is_under(host: str, domain: str) -> bool:
    """Return whether a canonical host is this domain or one of its subdomains."""
    return host == domain or host.endswith(f".{domain}")


@lru_cache(maxsize=2048)  # IDNA encoding is slow, and every rule asks for the same host.
def _normalize_host(host: str) -> str | None:
    with suppress(ValueError):
        address = ip_address(host.removeprefix("[").removesuffix("]"))
        return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
    if max(map(len, host.split("."))) > _LABEL_CHARS:
        return None
    try:
        name = host.encode("idna").decode().lower().removesuffix(".")
    except UnicodeError:
        return None
    return name if _DOMAIN.fullmatch(name) and not _NUMERIC_LABEL.fullmatch(name.rpartition(".")[2]) else None


_SUBSTITUTIONS = ("$(", "`", "<(", ">(", "$[", "${}", "${ ", "${|")
_SHELL_SYNTAX = re.compile(r"[;&|<>()`$]")
_SHELL_TOKEN = re.compile(r"[;&|()`\n\r]|[<>]|[^\s;&|()`<>]+")
_COMMAND_SEPARATORS = frozenset(";&|()`\n\r")
_SIMPLE_WORD = re.compile(r"[\w./+:@~-]+|\[\[?")
_EXPANSION = re.compile(r"[$`*?]|\[[^\[]|\{[^}]")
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
    """Return whether a shell might run a command while it expands this text."""
    return any(mark in text for mark in _SUBSTITUTIONS) or ("\\\n" in text and "(" in text)


def program_name(word: str) -> str:
    """Return a program's base name, in lower case and without `.exe`, since some systems ignore both."""
    return word.rpartition("/")[2].casefold().removesuffix(".exe")


def is_launcher(word: str) -> bool:
    """Return whether this program exists to run another, as `env` and `sudo` do."""
    return program_name(word) in _LAUNCHERS


@dataclass(frozen=True)
class CommandLine:
    """Tells which programs a command line runs.

    A tool may pass the line to any shell or to none, so no single grammar can parse it. It is read in two ways instead:
    strictly, for what it certainly runs, and loosely, for everything that it might run.
    """

    text: str
    arguments: tuple[str, ...] = ()
    """Words that follow the text, already split."""
    stdin: str = ""
    through_shell: bool = False

    def surely_starts_with(self, prefix: Sequence[str]) -> bool:
        """Return whether this is a single command, free of shell syntax, that starts with exactly these words."""
        return self._strict_words[: len(prefix)] == list(prefix)

    def may_run(self, prefix: Sequence[str]) -> bool:
        """Return whether any command in the line might be this one, by any path and with options between its words."""
        words, programs = self._loose_parse
        indexes = programs.get(program_name(prefix[0]))
        if not indexes:
            return False
        after = words[min(indexes) + 1 :]
        remaining = iter(after)
        return all(word in remaining for word in prefix[1:]) or any("$" in word or word == "`" for word in after)

    @cached_property
    def computes_a_program(self) -> bool:
        """Whether a shell would compute a program's name by expansion, as for `$X` or `/bin/r?`."""
        words, programs = self._loose_parse
        return any(_EXPANSION.search(words[index]) for index in set().union(*programs.values()))

    @cached_property
    def _strict_words(self) -> list[str]:
        line = " ".join((self.text, *self.arguments))
        if self.through_shell or _SHELL_SYNTAX.search(line) or not line.replace("\t", " ").isprintable():
            return []
        return [*self.text.split(), *self.arguments]

    @cached_property
    def _loose_parse(self) -> tuple[list[str], dict[str, list[int]]]:
        """The unquoted words, and the indexes among them of each name that might be a program."""
        tokens = _SHELL_TOKEN.findall(" ".join((self.text, *self.arguments)).replace("\\\n", ""))
        candidates = []
        for index, token in enumerate(tokens):
            follows_separator = index == 0 or tokens[index - 1] in _COMMAND_SEPARATORS
            is_first = follows_separator and (token == "`" or token not in _COMMAND_SEPARATORS)
            before_backtick = "`" in tokens[index + 1 : index + 2]
            if token in _FIND_ACTIONS or (is_first and (_hides_the_program(token) or before_backtick)):
                tokens += _SHELL_TOKEN.findall(self.stdin)
                candidates += range(index, len(tokens))
                break
            if is_first:
                candidates.append(index)
        words = [token.translate(_UNQUOTE) for token in tokens]
        programs: dict[str, list[int]] = {}
        for index in candidates:
            as_windows_path = tokens[index].replace("\\", "/").translate(_UNQUOTE)
            for name in {program_name(words[index]), program_name(as_windows_path)}:
                programs.setdefault(name, []).append(index)
        if tokens and self.text.startswith(("/", ".")):
            # Without a shell, the whole text may be a program's path, including its spaces.
            programs.setdefault(program_name(self.text), []).append(0)
        return words, programs


def _hides_the_program(first_word: str) -> bool:
    """Return whether any later word might be the program, as after `sudo`, an assignment, a redirection or a quote."""
    return not _SIMPLE_WORD.fullmatch(first_word) or first_word.isdigit() or is_launcher(first_word)
