"""What keeps a worker that has no key away from encrypted runs."""

from collections.abc import Sequence
from typing import Any

from temporalio.worker import WorkflowInstance, WorkflowInstanceDetails, WorkflowRunner

from .encryption import Keyring, encrypted_parts


class KeylessRunner(WorkflowRunner):
    """Turns away a task that holds encrypted data. A codec could do that too, but would slow down every other task."""

    def __init__(self, runner: WorkflowRunner) -> None:
        self._runner = runner

    def prepare_workflow(self, defn: Any) -> None:
        self._runner.prepare_workflow(defn)

    def set_worker_level_failure_exception_types(self, types: Sequence[type[BaseException]]) -> None:
        self._runner.set_worker_level_failure_exception_types(types)

    def create_instance(self, det: WorkflowInstanceDetails) -> WorkflowInstance:
        instance = self._runner.create_instance(det)
        activate = instance.activate

        def activate_if_plain(act: Any) -> Any:
            for part in encrypted_parts(act.SerializeToString()):
                Keyring().decrypt(part)
            return activate(act)

        instance.activate = activate_if_plain
        return instance
