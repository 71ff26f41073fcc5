"""A project: the folder that holds a user's definitions, tools, settings and state."""

import difflib
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..schemas.errors import RefusedError

if TYPE_CHECKING:
    from .kerf_config import KerfConfig

SETTINGS_FILE = "chainwright.toml"
DEFINITION_SUFFIXES = (".json", ".jsonc", ".yaml", ".yml")
KERF_MARKER = ".kerf"
MARKERS = (SETTINGS_FILE, KERF_MARKER)


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls, start: Path | None = None) -> "Project":
        """The nearest folder upwards that has a marker, else `start` itself."""
        start = (start or Path.cwd()).resolve()
        for folder in (start, *start.parents):
            if any((folder / marker).exists() for marker in MARKERS):
                return cls(folder)
        return cls(start)

    @property
    def settings_file(self) -> Path:
        return self.root / SETTINGS_FILE

    @property
    def workflows(self) -> Path:
        return self.root / "workflows"

    @property
    def tools(self) -> Path:
        return self.root / "tools"

    @property
    def policy_file(self) -> Path:
        return self.root / "policy.json"

    @property
    def state(self) -> Path:
        return self.root / ".chainwright"

    @property
    def made_by_kerf(self) -> bool:
        return (self.root / KERF_MARKER).exists()

    def kerf_config(self) -> "KerfConfig":
        """Raises `InvalidChainError`, a `RefusedError`."""
        from .kerf_config import KERF_CONFIG_FILE, read_kerf_config

        return read_kerf_config(self.root / KERF_CONFIG_FILE)

    def names(self) -> list[str]:
        """Of the definitions in `workflows/`."""
        return [self._names(path)[0] for path in definitions_in(self.workflows)]

    def definition(self, name: str) -> Path | None:
        """The file in `workflows/` with this name, which is its path there with or without the suffix."""
        matches = [
            path for path in definitions_in(self.workflows) if unicodedata.normalize("NFC", name) in self._names(path)
        ]
        if len(matches) > 1:
            raise RefusedError(f'"{name}" could be {" or ".join(path.name for path in matches)}; give the suffix too')
        return matches[0] if matches else None

    def suggest_definition(self, name: str) -> str:
        """For a name that no definition has."""
        known = self.names()
        if nearest := difflib.get_close_matches(name, known, n=1):
            return f'did you mean "{nearest[0]}"?'
        return f"it has {', '.join(known[:20])}" if known else "`chainwright init` makes one with examples"

    def definition_not_found(self, name: str) -> RefusedError:
        advice = self.suggest_definition(name)
        return RefusedError(f'there is no file "{name}", and no chain of that name in {self.workflows}; {advice}')

    def _names(self, path: Path) -> tuple[str, str]:
        relative = path.relative_to(self.workflows)
        # macOS may store a name's accents apart from their letters.
        name, file = (unicodedata.normalize("NFC", each.as_posix()) for each in (relative.with_suffix(""), relative))
        return name, file

    def create_state_folder(self) -> Path:
        """Create the state folder, private to its owner and ignored by git."""
        self.state.mkdir(mode=0o700, exist_ok=True)
        ignore = self.state / ".gitignore"
        if not ignore.exists():
            ignore.write_text("*\n")
        return self.state


def definitions_in(folder: Path) -> list[Path]:
    """The definition files in a folder and below it, hidden ones left out."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in DEFINITION_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
