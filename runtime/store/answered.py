"""The index of the asks that each person has answered. Temporal could find those only by reading every run.

An entry is `asks/by/PERSON/ASK`. It holds the run's id, like the other files under `asks/`, so `gc` deletes it with
the run.
"""

from ...schemas.text import approver_key
from . import Store, digest_of


async def index_answer(store: Store, by: str, ask_id: str, run_id: str) -> None:
    # The id comes from a workflow, and must not lead out of the folder. The journal has the answer, so no sync is due.
    if ask_id.isalnum():
        await store.backend.write(f"{_folder(by)}/{ask_id}", run_id.encode(), durable=False)


async def asks_answered_by(store: Store, name: str) -> list[str]:
    """Return the ids of the asks that someone has answered under this name, the latest answer first."""
    files = sorted(await store.backend.list_files(_folder(name)), key=lambda file: file.modified, reverse=True)
    return [file.name.rpartition("/")[2] for file in files]


def _folder(name: str) -> str:
    return f"asks/by/{digest_of(approver_key(name).encode())[:32]}"
