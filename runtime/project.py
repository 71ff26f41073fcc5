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
    """The paths of one project, and the look-up of its definitions by name."""

    root: Path

    @classmethod
    def find(cls, start: Path | None = None) -> "Project":
        """Return the nearest folder at or above `start` that has one of the `MARKERS`, or else `start` itself."""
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
    def ports_file(self) -> Path:
        return self.state / "embedded.json"

    @property
    def made_by_kerf(self) -> bool:
        return (self.root / KERF_MARKER).exists()

    def kerf_config(self) -> "KerfConfig":
        """Read `kerf.toml`. Raise `InvalidChainError` if it has a bad value."""
        # Imported here, because every command loads this module and few need the schemas that this one loads.
        from .kerf_config import KERF_CONFIG_FILE, read_kerf_config

        return read_kerf_config(self.root / KERF_CONFIG_FILE)

    def create_state_folder(self) -> Path:
        """Create the state folder, private to its owner and ignored by git, and return it."""
        self.state.mkdir(mode=0o700, exist_ok=True)
        ignore = self.state / ".gitignore"
        if not ignore.exists():
            ignore.write_text("*\n")
        return self.state

    def names(self) -> list[str]:
        """Return the names of the definitions in `workflows/`."""
        return [self._names_of(path)[0] for path in definitions_in(self.workflows)]

    def definition(self, name: str) -> Path | None:
        """Return the file that has this name, which is its path in `workflows/` with or without the suffix."""
        wanted = unicodedata.normalize("NFC", name)
        matches = [path for path in definitions_in(self.workflows) if wanted in self._names_of(path)]
        if len(matches) > 1:
            raise RefusedError(f'"{name}" could be {" or ".join(path.name for path in matches)}; give the suffix too')
        return matches[0] if matches else None

    def suggest_definition(self, name: str) -> str:
        """Return the advice that ends an error about a name that no definition has."""
        known = self.names()
        if nearest := difflib.get_close_matches(name, known, n=1):
            return f'did you mean "{nearest[0]}"?'
        return f"it has {', '.join(known[:20])}" if known else "`chainwright init` makes one with examples"

    def definition_not_found(self, name: str) -> RefusedError:
        advice = self.suggest_definition(name)
        return RefusedError(f'there is no file "{name}", and no chain of that name in {self.workflows}; {advice}')

    def _names_of(self, path: Path) -> tuple[str, str]:
        """Return a definition's name without and with its suffix."""
        # macOS may store a name's accents apart from their letters.
        relative = Path(unicodedata.normalize("NFC", path.relative_to(self.workflows).as_posix()))
        return relative.with_suffix("").as_posix(), relative.as_posix()


def definitions_in(folder: Path) -> list[Path]:
    """Return the definition files in a folder and below it, except hidden ones."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in DEFINITION_SUFFIXES
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
