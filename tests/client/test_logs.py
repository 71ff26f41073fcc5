"""`logs`, `stats` and `flagged`, over our runs and the files that kerf left."""

import json
import os
import tracemalloc

import pytest

from chainwright.runtime.project import Project
from chainwright.starter.runs.logs import RunLog
from support.builders import chain, chat, task
from support.command import Command
from support.project import until
from support.simulations import add_rig, request

pytestmark = pytest.mark.long

SORT = {
    "tool_chain": [{"tool": "lowercase"}, {"tool": "strip_html", "condition": "has_html"}],
    "task_type": "classification",
    "template_params": {"categories": "bug, question"},
    "fallback": "flag",
}
BUG = {"category": "bug", "confidence": "high"}
GOOD = {"content": json.dumps(BUG), "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
BAD = {"content": "no", "usage": {"prompt_tokens": 300, "completion_tokens": 1}}


def write_kerf_log(root, name, time=1, **fields):
    entry = {
        "workflow": "sort",
        "timestamp": "2025-01-01T00:00:00+00:00",
        "input_preview": "Old",
        "task_type": "classification",
        "tool_chain": ["lowercase"],
        "fallback_policy": "flag",
        "fallback_triggered": True,
        "preprocessed": "old",
        "result": {"error": "no reply", "flagged": True},
        **fields,
    }
    (root / "logs").mkdir(exist_ok=True)
    (root / "logs" / name).write_text(json.dumps(entry))
    os.utime(root / "logs" / name, (time, time))
    return entry


async def listed(project, *ids):
    """Temporal's list of runs lags a little behind their ends."""

    async def has_all():
        return {run.id for run in await project.client.runs(limit=200) if run.status.finished} >= {*ids}

    await until(has_all, "the runs to be listed")


async def test_kerf_s_own_logs_are_read_with_no_server_and_damaged_ones_are_skipped(tmp_path):
    cli = Command(tmp_path)
    assert (await cli("stats", "--json")).json == {"total_runs": 0}
    write_kerf_log(tmp_path, "a.json", 3)
    clean = {"workflow": "clean", "task_type": None, "fallback_triggered": False, "result": {"output": "é"}}
    newest = write_kerf_log(tmp_path, "b.json", 2, **clean)
    write_kerf_log(tmp_path, "c.json", 1, **clean)
    (tmp_path / "logs" / "half.json").write_text('{"workflow": "clean", "preprocessed": ')

    shown = await cli("logs", "--last", "1", "--workflow", "clean")

    assert shown.out == f"\n--- b.json ---\n{json.dumps(newest, indent=2, ensure_ascii=False)}\n"
    assert "half.json" in shown.err
    assert (await cli("stats")).out == (
        "Total runs: 3\n\nWorkflows:\n  clean: 2\n  sort: 1\n\nLLM runs: 1\nTool-only runs: 2\n"
        "Fallback triggered: 1 (33.3%)\nErrors: 1\nSuccess rate: 66.7%\n"
    )
    assert not (tmp_path / ".chainwright").exists()


async def test_every_run_of_every_format_is_logged_and_counted_with_what_it_spent(project):
    with (project.root / "chainwright.toml").open("a") as settings:
        settings.write('\n[prices."scripted/main"]\ninput = 1000\noutput = 2000\n')
    project.write("workflows/sort.json", SORT)
    project.write("workflows/find.json", {"tool_chain": [{"tool": "extract_json"}]})
    project.model.script(GOOD, BAD, GOOD)
    old = write_kerf_log(project.root, "old.json")
    asked = [("sort", "A" * 300), ("sort", "B"), ("find", "[]"), ("find", "none"), (chain(chat()), "hi")]
    runs = [await project.run(*each) for each in asked]
    await listed(project, *(run.id for run in runs))
    cli = Command(project.root)

    talk, failed, found, flagged, good, oldest = (await cli("logs", "--json")).json
    stats = (await cli("stats", "--json")).json

    assert oldest == old
    assert {key: good[key] for key in old} == {
        **old,
        "timestamp": good["timestamp"],
        "input_preview": "A" * 200,
        "tool_chain": ["lowercase", "strip_html"],
        "fallback_triggered": False,
        "preprocessed": "a" * 300,
        "result": BUG,
    }
    assert (flagged["fallback_triggered"], flagged["result"]) == (True, runs[1].output)
    assert (found["preprocessed"], found["result"], found["fallback_policy"]) == ([], {"output": []}, "retry")
    assert (failed["status"], failed["result"]) == ("FAILED", {"error": runs[3].error})
    assert (talk["id"], talk["usage"]["input_tokens"]) == (runs[4].id, 100)
    usage = stats.pop("usage")
    assert stats == {
        "total_runs": 6,
        "workflows": {"sort": 3, "find": 2, "test": 1},
        "llm_runs": 4,
        "tool_only_runs": 2,
        "fallback_triggered": 2,
        "fallback_rate": 0.333,
        "error_count": 3,
        "success_rate": 0.5,
    }
    assert (usage["runs"], usage["tokens"], usage["cost"]) == (3, 521, pytest.approx(0.542))
    assert {step: each["tokens"] for step, each in usage["workflows"]["sort"]["steps"].items()} == {
        "classification": 411
    }
    assert usage["costliest_runs"][0]["id"] == runs[1].id
    rows = [line.split() for line in (await cli("stats", "--workflow", "sort")).out.split("\n")]
    assert ["classification", "2", "400", "11", "$0.4220"] in rows


async def test_a_flagged_result_is_listed_until_a_rerun_takes_its_place(project):
    project.write("workflows/sort.json", SORT)
    project.model.respond = lambda _: BAD
    ours = await project.run("sort", "Ours", labels={"customer": "acme"})
    write_kerf_log(project.root, "long.json", 1, input_preview="L" * 200, preprocessed="L" * 300)
    write_kerf_log(project.root, "short.json", 2)
    write_kerf_log(project.root, "gone.json", 3, workflow="gone")
    await listed(project, ours.id)
    cli = Command(project.root)
    assert [line.split()[0] for line in (await cli("flagged")).out.splitlines()[1:]] == [
        *("long.json", "short.json", "gone.json"),
        ours.id,
    ]
    project.model.respond = lambda request: BAD if request.body["messages"][-1]["content"] == "old" else GOOD

    lines = {line["id"]: line for line in map(json.loads, (await cli("flagged", "--rerun", code=1)).out.splitlines())}

    assert lines[ours.id]["result"] == lines["long.json"]["result"] == BUG
    assert (await project.client.show(lines[ours.id]["rerun"])).labels == {"customer": "acme"}
    assert '"gone"' in lines["gone.json"]["result"]["error"]
    assert sorted(each.body["messages"][-1]["content"] for each in project.model.requests[1:]) == [
        "L" * 300,
        "old",
        "ours",
    ]
    await listed(project, *(line["rerun"] for line in lines.values() if line["rerun"]))
    assert [each["id"] for each in (await cli("flagged", "--json")).json] == ["gone.json", lines["short.json"]["rerun"]]
    assert "no flagged result" in (await cli("flagged", ours.id, "--rerun", code=2)).err


async def test_a_simulation_task_is_logged_with_its_outputs(project):
    add_rig(project, "")
    run = await project.run(request("RIG"), {})
    await listed(project, run.id)

    (entry,) = (await Command(project.root)("logs", "--json")).json

    assert (entry["workflow"], entry["status"], entry["result"]) == ("RIG", "COMPLETED", {"answer": 42.5})


async def test_logs_and_stats_do_not_load_long_values_to_show_their_start(project):
    text = 'é"\n' * 3_000_000
    run = await project.run(chain(task("echo")), text)
    await listed(project, run.id)
    run_log = RunLog(Project(project.root))

    tracemalloc.start()
    try:
        (past,), counts = await run_log.latest(1, None), await run_log.stats(None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    (whole,) = await RunLog(Project(project.root), full_results=True).latest(1, None)

    assert peak < len(text) // 2
    assert (past.log["input_preview"], past.log["result"][:201]) == (text[:200], f"{text[:200]}…")
    assert counts["total_runs"] == 1
    assert whole.log["result"] == text
