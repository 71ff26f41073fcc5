"""Labels, and the filters of `runs`."""

import base64
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf.duration_pb2 import Duration
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from chainwright.runtime.encryption import KEYS_VARIABLE
from chainwright.schemas import RefusedError, UnavailableError
from chainwright.starter.runs.labels import checked_labels, parse_labels
from chainwright.starter.runs.search import run_filter
from support.api import serving
from support.builders import after, call, chain, chat, down, task
from support.command import Command
from support.project import until


@pytest.fixture
def ours():
    """A label that no other test's runs have, since tests share a namespace."""
    return {"test": uuid.uuid4().hex}


async def finds(project, expected, **conditions):
    """Wait until the search gives exactly these runs. Temporal's index lags."""

    async def found():
        return {run.id for run in await project.client.runs(**conditions)} == set(expected)

    await until(found, f"{conditions} to find {expected}")


@pytest.mark.parametrize(
    ("pairs", "problem"),
    [
        (["team"], "write it as KEY=VALUE"),
        (["=red"], "cannot be a label's key"),
        (["my team=red"], "cannot be a label's key"),
        (["team="], "1 to 200 characters"),
        (["team=a\nb"], "printable"),
        (["team=" + "x" * 201], "1 to 200 characters"),
        (["team=red", "team=blue"], "two values"),
        ([f"k{number}=v" for number in range(17)], "at most 16 labels"),
    ],
)
def test_a_bad_label_is_refused(pairs, problem):
    with pytest.raises(RefusedError, match=problem):
        parse_labels(pairs)


def test_a_labels_value_is_text():
    assert parse_labels(["query=a=b"]) == {"query": "a=b"}
    with pytest.raises(RefusedError, match='"order" must be printable text'):
        checked_labels({"order": 17})


@pytest.mark.parametrize(
    "conditions", [{"status": "done"}, {"since": "yesterday"}, {"since": "-2d"}, {"since": "9999-01-01"}]
)
def test_a_bad_filter_is_refused(conditions):
    with pytest.raises(RefusedError, match=next(iter(conditions.values()))):
        run_filter(**conditions)


def test_since_is_an_age_a_date_or_a_time():
    assert run_filter(since="2026-01-31T09:30+01:00").since == datetime(2026, 1, 31, 8, 30, tzinfo=UTC)
    assert run_filter(since="2026-01-31").since == datetime(2026, 1, 31).astimezone()
    assert datetime.now(UTC) <= run_filter(since="2d").since + timedelta(days=2) <= datetime.now(UTC)


async def test_runs_are_found_by_label_chain_status_and_start(project, ours):
    odd = "O'Neil \" OR 1=1 \\ ♡ " + "é" * 150
    most = {f"key{number}": "x" * 90 for number in range(14)}
    acme = await project.run(chain(task("a"), id="one"), labels={**ours, "customer": "acme", **most})
    upper = await project.run(chain(task("a", "raise_error"), id="it's"), labels={**ours, "customer": "ACME"})
    waiting = await project.start(chain(task("a", "approval"), id="one"), labels={**ours, "customer": odd})
    await project.ask(waiting)

    await finds(project, [acme.id, upper.id, waiting], labels=ours, since=timedelta(hours=1))
    await finds(project, [acme.id], labels={**ours, "customer": "acme"})
    await finds(project, [waiting], labels={**ours, "customer": odd}, status="waiting_approval")
    await finds(project, [acme.id, waiting], labels=ours, chain="one")
    await finds(project, [upper.id], labels=ours, chain="it's", status="FAILED")
    await finds(project, [upper.id, waiting], labels=ours, since=upper.started_at)
    assert acme.labels == {**ours, "customer": "acme", **most}
    await (await project.temporal()).get_workflow_handle(waiting).terminate()
    await finds(project, [waiting], labels=ours, status="cancelled")


async def test_labels_pass_to_children_later_executions_retries_and_forks(project, ours):
    project.configure(history_events=20)
    project.write("workflows/leaf.json", chain(task("only"), id="leaf"))
    loop = task("loop", branches=[after("loop->loop", 22, "sub")], goto="loop")
    project.write("workflows/main.json", chain(loop, call("leaf", goto="chat"), chat()))
    project.model.script(down(), {"content": "Hi"}, {"content": "Hi"})
    failed = await project.run("main", labels=ours)
    await finds(project, [failed.id], labels=ours, status="failed")

    await project.client.retry(failed.id)
    await project.result(failed.id)
    fork = await project.result(await project.client.fork(failed.id, "chat"))

    await finds(project, [failed.id, fork.id], labels=ours, status="completed")
    await finds(project, [], labels=ours, status="failed")
    await finds(project, [failed.steps[-2].child], labels=ours, chain="leaf", children=True)


async def test_a_child_workflow_is_found_since_its_own_start(project, ours):
    project.configure(history_events=20)
    loop = task("loop", branches=[after("loop->loop", 22, "end")], goto="loop")
    project.write("workflows/leaf.json", chain(loop, id="leaf"))
    run = await project.start(chain(task("go", "approval", goto="sub"), call("leaf")), labels=ours)
    ask = await project.ask(run)
    await project.client.answer(ask.id, "approve")
    child = (await project.result(run)).steps[-1].child

    await finds(project, [child], labels=ours, since=ask.opened_at, children=True)
    first, *later = await project.histories(child)
    assert (bool(later), (await project.client.show(child)).started_at) == (
        True,
        first.events[0].event_time.ToDatetime(UTC),
    )


async def test_with_a_key_no_label_is_in_clear_and_runs_from_before_each_key_are_found(project, ours, monkeypatch):
    old, new = (base64.b64encode(letter * 32).decode() for letter in (b"o", b"n"))
    runs, temporal = [], await project.temporal()
    for keys in ("", old, f"{new},{old}"):
        monkeypatch.setenv(KEYS_VARIABLE, keys)
        project.configure()
        runs.append(await project.client.start(chain(task("a")), labels=ours))
    await project.client.start(chain(task("a")), labels={"test": "another"})

    await finds(project, runs, labels=ours)
    stored = [(await temporal.get_workflow_handle(run).describe()).raw_description.SerializeToString() for run in runs]
    assert [ours["test"].encode() in each for each in stored] == [True, False, False]
    for run in await project.client.runs(labels={"test": "another"}) + await project.client.runs(labels=ours):
        await temporal.get_workflow_handle(run.id).terminate()


async def test_a_namespace_without_the_attribute_refuses_labels_and_runs_the_rest(project, monkeypatch):
    request = RegisterNamespaceRequest(
        namespace=project.queue, workflow_execution_retention_period=Duration(seconds=86400)
    )
    await (await project.temporal()).workflow_service.register_namespace(request)
    monkeypatch.setenv("TEMPORAL_NAMESPACE", project.queue)

    async def exists():
        try:
            return await project.temporal()
        except UnavailableError:
            return None

    await until(exists, "the namespace")
    run = await project.run(chain(task("a")))

    await finds(project, [run.id], chain="test", status="completed", since="1h")
    for attempt in (project.client.start(chain(task("a")), labels={"a": "b"}), project.client.runs(labels={"a": "b"})):
        with pytest.raises(RefusedError, match="--name ChainwrightLabels --type KeywordList"):
            await attempt


@pytest.mark.long
async def test_the_command_batches_schedules_and_the_api_label_their_runs(project, ours):
    cli, label = Command(project.root), f"test={ours['test']}"
    await project.work()
    async with serving(project) as api:
        await cli("run", "echo", "hi", "--label", label, "--label", "from=run")
        await cli("run", "echo", "--batch", "--label", label, "--label", "from=batch", stdin=b"input\na\nb\n")
        await api.start("echo", labels={**ours, "from": "api"})
        await cli("schedule", "add", "echo", "--every", "24h", "--id", project.queue, "--label", label)
        assert [each["labels"] for each in (await cli("schedule", "list", "--json")).json] == [ours]
        await (await project.temporal()).get_schedule_handle(project.queue).trigger()

        async def all_five():
            return (
                len(found := await api.get(f"/runs?label={label}&status=completed&chain=echo&since=1h")) == 5 and found
            )

        found = await until(all_five)
        await cli("schedule", "remove", project.queue)
        assert "KEY=VALUE" in await api.get("/runs?label=test", status=422)

    assert sorted(run["labels"].get("from", "") for run in found) == ["", "api", "batch", "batch", "run"]
    (line,) = (await cli("runs", "--label", label, "--label", "from=run")).out.splitlines()[1:]
    assert line.endswith(f"{label} from=run")
