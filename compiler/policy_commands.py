"""What a command line runs.

The tool may hand the line to any shell or to none, so it is not parsed by one shell's grammar. It is read twice:
narrowly, for what it surely runs, and widely, for everything that it might.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_SUBSTITUTIONS = ("$(", "`", "<(", ">(", "$[", "${}", "${ ", "${|")
_SHELL_SYNTAX = re.compile(r"[;&|<>()`$]")
_TOKEN = re.compile(r"[;&|()`\n\r]|[<>]|[^\s;&|()`<>]+")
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
        tokens = _TOKEN.findall(self._whole.replace("\\\n", ""))
        places = []
        for at, token in enumerate(tokens):
            is_first = (at == 0 or tokens[at - 1] in _SEPARATORS) and (token == "`" or token not in _SEPARATORS)
            if token in _FIND_ACTIONS or (is_first and (_hides_the_program(token) or "`" in tokens[at + 1 : at + 2])):
                tokens += _TOKEN.findall(self.stdin)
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
