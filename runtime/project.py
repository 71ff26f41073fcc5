"""A project: the folder that holds a user's definitions, tools, settings and state."""

from dataclasses import dataclass
from pathlib import Path

SETTINGS_FILE = "chainwright.toml"
DEFINITION_SUFFIXES = (".json", ".jsonc", ".yaml", ".yml")
_MARKERS = (SETTINGS_FILE, ".kerf")


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def find(cls, start: Path | None = None) -> "Project":
        """The nearest folder upwards that has a marker, else `start` itself."""
        start = (start or Path.cwd()).resolve()
        for folder in (start, *start.parents):
            if any((folder / marker).exists() for marker in _MARKERS):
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
    def state(self) -> Path:
        return self.root / ".chainwright"

    def make_state(self) -> Path:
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
