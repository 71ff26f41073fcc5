"""Prepares the workflows that an evaluation runs: each with one model, and the judge."""

import json
import os
import re
from dataclasses import dataclass, replace
from typing import Any

from ...activities.handlers import HANDLERS
from ...activities.tools.mcp.config import MCP_FILE
from ...compiler.source.positions import strings_in
from ...runtime.project import Project
from ...runtime.settings import Settings
from ...runtime.store.backend import digest_of
from ...schemas.errors import RefusedError
from ...schemas.plan import Plan, Task
from ..batch.runs import LineConfig

_TOOL_FILES = ("tools/**/*.py", "adapters/**/*.py", MCP_FILE)
_ACTION = re.compile(r"\{\{.*?\}\}")


@dataclass(frozen=True)
class Variant:
    """A workflow with the model that it is evaluated on."""

    workflow: str
    config: LineConfig
    model: str | None = None
    """The model from `--model`."""

    @property
    def name(self) -> str:
        return f"{self.workflow} on {self.model}" if self.model else self.workflow

    @property
    def plan(self) -> Plan:
        if not isinstance(plan := self.config.compiled.definition, Plan):
            raise RefusedError(
                f"{self.workflow} is a simulation task, which checks its own results; eval takes a chain"
            )
        return plan

    @property
    def _tasks(self) -> list[Task]:
        return [task for plan in (self.plan, *self.plan.callees.values()) for task in plan.tasks]

    def on_model(self, model: str) -> "Variant":
        """Return this workflow with the model in every task, also in those that name their own."""
        if not all(part.strip() for part in model.partition("/")):
            raise RefusedError(f'--model "{model}": write it as provider/model')
        if not any(HANDLERS[task.handler].uses_model for task in self._tasks):
            raise RefusedError(f"--model would change nothing, since no task of {self.workflow} calls a model")
        compiled = replace(self.config.compiled, definition=_plan_on_model(self.plan, model))
        return Variant(self.workflow, replace(self.config, compiled=compiled, model=model), model)

    def fingerprint(self, project: Project, settings: Settings) -> list[Any]:
        """Return what a case's output depends on besides its input. It is part of the run's id."""
        config, compiled = self.config, self.config.compiled
        records = [each and each.encode().decode() for each in (self.plan, compiled.policy, compiled.evaluation)]
        files = [file for pattern in _TOOL_FILES for file in sorted(project.root.glob(pattern)) if file.is_file()]
        servers = {name: [backend.base_url, backend.accepts] for name, backend in settings.backends.items()}
        return [
            self.name,
            records,
            config.vars,
            config.model,
            servers,
            [digest_of(each.read_bytes()) for each in files],
        ]

    def attached_files(self, project: Project, given: Any) -> list[str]:
        """Return the digests of the project's files that an `attach` names, or may get from this input."""
        if not (items := [item for task in self._tasks for item in task.attach]):
            return []
        # What a template will give is not known yet, so each text and number of the input is tried in its place.
        parts = ["", *(text for _, text in strings_in([given])), *re.findall(r"\d+", json.dumps(given))]
        paths = dict.fromkeys(part.join(_ACTION.split(item)) for item in items for part in parts)
        # Unlike the method of `Path`, this takes text that is too long for a name.
        files = filter(os.path.isfile, (project.root / path for path in paths))
        inside = (file for file in files if file.resolve().is_relative_to(project.root.resolve()))
        return [digest_of(file.read_bytes()) for file in inside if os.access(file, os.R_OK)]


def _plan_on_model(plan: Plan, model: str) -> Plan:
    provider, _, name = model.partition("/")

    def on_model(task: Task) -> Task:
        # A short task's model is split at its first slash, and the model's own name may have one.
        models, retry = (model if task.short else name,), task.model.retry.replace(fallback_model=None)
        return task.replace(model=task.model.replace(models=models, providers=(provider,), retry=retry))

    tasks = tuple(on_model(task) if HANDLERS[task.handler].uses_model else task for task in plan.tasks)
    return plan.replace(tasks=tasks, callees={key: _plan_on_model(child, model) for key, child in plan.callees.items()})
