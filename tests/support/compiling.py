"""Short ways to write a chain and compile it, for tests that need no server."""

from chainwright.activities.handlers import HANDLERS
from chainwright.compiler.compile import compile_definition


def compile_source(source, **options):
    return compile_definition(source, HANDLERS, **options)


def task(name, handler="noop", *branches, on_failure=None, **fields):
    """Return a task. A branch given as text is a default branch to that task."""
    branches = [{"operator": "default", "goto": one} if isinstance(one, str) else one for one in branches]
    fields = {key.removesuffix("_"): value for key, value in fields.items()}
    if handler == "tools":
        fields.setdefault("tools", {"name": "crm", "tool_name": "find"})
    return {"id": name, "handler": handler, "transition": {"branches": branches, "on_failure": on_failure}, **fields}


def branch(operator, when, goto="end"):
    return {"operator": operator, "when": when, "goto": goto}


def counter(edge, goto="end", when="3"):
    return {"operator": "edge_traversed_at_least", "edge": edge, "when": when, "goto": goto}


def compiled(*tasks, strict=False, **fields):
    return compile_source({"id": "chain", "tasks": list(tasks), **fields}, strict=strict)


def errors(result):
    return {(finding.task, finding.kind) for finding in result.findings if finding.severity == "error"}


def warnings(result):
    return {(finding.task, finding.kind) for finding in result.findings if finding.severity == "warning"}
