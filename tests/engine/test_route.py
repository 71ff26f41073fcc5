"""A route never guesses."""

import threading

import pytest

from chainwright.activities.handlers.route import label_in_json, label_of, mentions_a_label
from chainwright.schemas.budget import Budget
from support.builders import chain, path_of, task, when
from support.project import kill

LABELS = ("safe", "unsafe", "needs_review", "C", "C++", "1", "-1", "安全")
BUSY = {"error": {"status": 500, "message": "Busy"}}


def router(**config):
    branches = [when("equals", "safe", "post"), when("equals", "unsafe", "drop"), when("contains", "safe", "post")]
    return chain(task("sort", "route", "other", branches, execute_config=config), *map(task, ["post", "drop", "other"]))


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        *((each, "unsafe") for each in ("Unsafe.", '"UNSAFE"', "**Unsafe**.", "`unsafe`", "- unsafe", "## “Unsafe!”")),
        ("```text\nunsafe\n```", "unsafe"),
        ("Needs review", "needs_review"),
        (r"needs\_review", "needs_review"),
        ("c++.", "C++"),
        ("-1.", "-1"),
        ("「安全」。", "安全"),
        *(
            (each, None)
            for each in ("not safe", "safe, unsafe", "un-safe", "~~safe~~", "!safe", "C#", "11", ".1", ".", "<1", "> 1")
        ),
    ],
)
def test_a_label_counts_only_as_the_whole_answer(answer, label):
    assert label_of(answer, LABELS) == label


def test_labels_that_differ_only_in_case_need_their_exact_case():
    assert [label_of(answer, ("US", "us")) for answer in ("US", "us", "Us")] == ["US", "us", None]


@pytest.mark.parametrize(
    ("answer", "label"),
    [('{"label": "safe"}', "safe"), ('"safe"', "safe"), ('{"label": 1}', "1"), ('{"safe": false}', None), ("[]", None)],
)
def test_a_label_is_read_from_the_reply_to_a_schema(answer, label):
    assert label_in_json(answer, LABELS) == label


def test_an_answer_mentions_a_label_in_any_of_its_forms():
    assert mentions_a_label("This NEEDS REVIEW, I think", ["needs_review"])
    assert not mentions_a_label("small talk", ["billing"])


async def test_an_answer_that_only_mentions_labels_is_asked_for_again_by_schema(project):
    project.model.script({"content": "It is not safe."}, {"content": '{"label": "unsafe"}'})
    record = await project.run(router())

    assert (path_of(record), record.usage.model_calls) == ([("sort", 0, "unsafe"), ("drop", 0, "noop")], 2)
    schema = project.model.requests[1].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["label"]["enum"] == ["safe", "unsafe", "(none of these)"]


async def test_a_second_answer_that_is_no_label_takes_the_default_and_no_contains_branch(project):
    project.model.script({"content": "It is not safe."}, {"content": "Still not safe."})
    record = await project.run(router())

    assert [step.task for step in record.steps] == ["sort", "other"]
    assert "Still not safe." in str(record.warnings)


async def test_the_second_request_counts_against_the_budget(project):
    project.model.script({"content": "It is not safe."})
    record = await project.run(router(), budget=Budget(model_calls=1))

    assert (record.error_kind, len(project.model.requests)) == ("budget", 1)


async def test_both_requests_share_the_retry_policy(project):
    project.model.script(BUSY, {"content": "It is not safe."}, BUSY, BUSY)
    record = await project.run(router(retry_policy={"max_attempts": 3, "initial_backoff": "1ms"}))

    assert (record.error_kind, record.usage.model_calls, project.model.unused) == ("task", 4, [])
    assert "request 3 of 3" in record.error


@pytest.mark.long
async def test_a_kill_during_the_second_request_does_not_repeat_the_first(project):
    usage = {"usage": {"prompt_tokens": 1000}}
    first, second = ({"content": text, **usage} for text in ("It is not safe.", '{"label": "unsafe"}'))
    project.model.script(first, {"hold": threading.Event()}, second)
    worker = await project.spawn()
    run = await project.start(router())
    await project.requests(2)
    kill(worker)
    await project.spawn()
    record = await project.result(run)

    assert (record.steps[0].eval, record.usage.model_calls, record.usage.repeated_calls) == ("unsafe", 2, 1)
    assert ["response_format" in each.body for each in project.model.requests] == [False, True, True]
    assert 2000 < record.usage.input_tokens < 2100, "the lost request counts too, by an estimate"
