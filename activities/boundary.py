"""What every activity passes through: the one place where our errors become Temporal's."""

import logging
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from ..runtime.children import ChildKilledError, ChildStartError
from ..runtime.plain_json import plain_text
from ..runtime.secrets import mask_secrets
from ..runtime.store import DamagedValueError, Store, StoreUnavailableError
from ..runtime.temporal import has_search_attributes
from ..schemas.contracts import PROCESS_LOST, RUN_FAILED, WORKER_UNFIT, Failure
from ..schemas.text import clip
from .lifeline import Lifeline
from .steps.errors import BackOffError, FatalError, UnfitError

_MESSAGE_CHARS = 600
_SHORTEST_DELAY_SECONDS = 0.001

_log = logging.getLogger(__name__)

T = TypeVar("T")


class Boundary:
    def __init__(self, store: Store) -> None:
        self.lifeline = Lifeline()
        self._store = store
        self._searchable: bool | None = None

    async def searchable(self) -> bool:
        if self._searchable is None:
            self._searchable = await has_search_attributes(activity.client())
        return self._searchable

    async def guard(self, work: Callable[[], Coroutine[Any, Any, T]], store: str | None, task: str | None) -> T:
        """Work for a run in `store`. Each error gets a type that the workflow knows, so none is retried by accident."""
        try:
            self._check_store(store)
            return await self.lifeline.sustain(work())
        except ApplicationError:
            raise
        except BackOffError as error:
            delay = timedelta(seconds=max(error.seconds, _SHORTEST_DELAY_SECONDS))
            translated = failure("CallFailed", str(error), final=False, delay=delay)
        except (UnfitError, StoreUnavailableError, ChildStartError) as error:
            _log.warning("a run is waiting: %s", error)
            translated = failure(WORKER_UNFIT, str(error), final=False)
        except ChildKilledError as error:
            _log.warning("a call lost its process: %s", error)
            translated = failure(PROCESS_LOST, str(error))
        except FatalError as error:
            translated = failure(RUN_FAILED, str(error), error.failure)
        except DamagedValueError as error:
            translated = failure(RUN_FAILED, str(error), Failure(kind="store", task=task, message=str(error)))
        except Exception as error:
            _log.exception("unexpected error in %s", activity.info().activity_type)
            message = _short(f"unexpected {type(error).__name__} in Chainwright (see the worker's log): {error}")
            translated = failure(RUN_FAILED, message, Failure(kind="internal", task=task, message=message))
        raise translated

    def _check_store(self, wanted: str | None) -> None:
        if wanted not in (None, self._store.id):
            raise UnfitError(
                f"this worker sees another value store ({self._store.place}, id {self._store.id}) than the run (id "
                f"{wanted}); give workers and clients one store with CHAINWRIGHT_STORE, or each project a task_queue"
            )


def failure(
    kind: str, message: str, *details: Any, final: bool = True, delay: timedelta | None = None
) -> ApplicationError:
    # Benign, or the SDK logs a traceback for what is an ordinary event in a run.
    return ApplicationError(
        _short(message),
        *details,
        type=kind,
        non_retryable=final,
        next_retry_delay=delay,
        category=ApplicationErrorCategory.BENIGN,
    )


def _short(message: str) -> str:
    return plain_text(clip(mask_secrets(message), _MESSAGE_CHARS))
