"""Helpers that write an evaluation's workflows and cases, and read its report."""

import json


def workflow(project, name, *tasks, **fields):
    project.write(f"workflows/{name}.json", {"id": name, "tasks": list(tasks), **fields})


def write_cases(project, *cases):
    """Write `cases.jsonl`. A case is a line's object, or a pair of its input and what it expects."""
    lines = [each if isinstance(each, dict) else {"input": each[0], "expect": each[1]} for each in cases]
    project.write("cases.jsonl", "".join(json.dumps(line) + "\n" for line in lines))


async def evaluate(cli, name, *flags, code=0):
    return (await cli("eval", name, "cases.jsonl", "--json", *flags, code=code)).json


def outcomes(report, variant=0):
    return [case["results"][variant]["outcome"] for case in report["cases"]]


def reasons(report):
    return [case["results"][0]["reason"] for case in report["cases"]]
