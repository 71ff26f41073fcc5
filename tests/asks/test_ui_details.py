"""The Markdown that the Temporal web UI shows. `tests/ui` looks at it in a browser."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from chainwright.activities.asks.preview import is_copy_of_preview, preview_of
from chainwright.runtime.temporal.converter import DATA_CONVERTER
from chainwright.schemas.asks import AnswerSignal, AskRequest, ClosedAsk, OpenAsk, RefusedAnswer, Vote, answer_problem
from chainwright.schemas.contracts import Failure
from chainwright.schemas.details import LiveState
from chainwright.schemas.plan import ApprovalRules
from chainwright.schemas.record import Status
from chainwright.schemas.summary import RunSummary
from chainwright.schemas.text import as_markdown, as_markdown_block, as_markdown_json
from chainwright.workflows import ui_details

NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)
MARKUP = ["`", "```", "~~~", "\n", "\r", "    ", "\t", "*", "_", "# ", "1. ", "- ", "> ", "|", "\\", "&lt;", "<b>", "a"]
HOSTILE = st.lists(st.sampled_from([*MARKUP, "![a](b)", "\u202e", "\x1b", "支", "x" * 50]), min_size=1).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


def details(summary, decided=(), execution="RUNNING", **live):
    return ui_details.details(summary, decided, LiveState("run-1", execution=execution, **live))


def waiting(kind="approval", votes=(), refusals=(), chain="refund", **fields):
    fields = {"task": "pay", "question": "May it?", **fields}
    request = AskRequest(id="abcde23456", kind=kind, detail="d" * 64, digest="d" * 16, **fields)
    ask = OpenAsk(request=request, opened_at=NOON, expires_at=NOON, votes=votes)
    return RunSummary(
        chain=chain, store="", status=Status.WAITING_APPROVAL, task=request.task, waiting=(ask,), refusals=refusals
    )


def blocks(markdown):
    return [token.content for token in MarkdownIt().parse(markdown) if token.type == "fence"]


def structure(markdown):
    return [each.type for token in MarkdownIt().parse(markdown) for each in (token, *(token.children or ()))]


def test_the_shown_payload_is_an_answer_to_the_open_ask():
    summary = waiting(preview='{"amount": 5}')
    question, arguments, payload = blocks(details(summary))
    signal = AnswerSignal.model_validate_json(payload)

    assert (question, arguments) == ("May it?\n", '{"amount": 5}\n')
    assert (signal.action, signal.digest, answer_problem(summary.waiting, signal)) == ("approve", "d" * 16, None)


@pytest.mark.parametrize("kind", ["unknown_outcome", "failure", "lost_worker"])
def test_the_payload_for_an_operators_ask_leaves_the_choice_to_the_operator(kind):
    summary = waiting(kind)
    payload = json.loads(blocks(details(summary))[-1])

    assert payload["action"] == ""
    for action in ("retry", "done", "fail"):
        assert answer_problem(summary.waiting, AnswerSignal(**{**payload, "action": action})) is None


def test_no_signal_is_offered_where_none_could_count():
    page = details(waiting(gate=ApprovalRules(authenticated=True)))

    assert blocks(page) == ["May it?\n"]
    assert "only authenticated answers" in page


def test_the_page_says_who_may_approve_who_has_and_until_when():
    vote = Vote(action="approve", by="Ana", at=NOON)
    page = details(waiting(gate=ApprovalRules(approvers=("Ana", "Bo"), quorum=2), votes=(vote,)))

    assert "Approvers: `Ana`, `Bo`. It has 1 of 2 approvals, from `Ana`. Expires 2030-01-02 12:00:00 UTC." in page


def test_a_finished_run_shows_its_error_and_offers_no_signal():
    ending = {"status": Status.FAILED, "failure": Failure(kind="task", task="pay", message="no funds")}
    page = details(waiting(refusals=(RefusedAnswer(why="late"),)).model_copy(update=ending))

    assert page.startswith("### Failed\n\nChain `refund`, task `pay`\n\n```\nno funds\n```")
    assert page.endswith("`chainwright status run-1`")


def test_an_earlier_execution_points_to_the_newest_and_offers_no_signal():
    page = details(waiting(), execution="CONTINUED_AS_NEW")

    assert (blocks(page), page.endswith("(namespaces/{namespace}/workflows/run-1).")) == ([], True)


def test_a_long_value_at_any_depth_hides_no_short_one():
    long = "x" * 5_000
    preview = preview_of({"note": long, "lines": [long] * 500, "order": {"note": long, "id": 7}, "amount": 4800})
    shown = json.loads(preview.text)

    assert (preview.omits, shown["amount"], shown["order"]["id"]) == ("values", 4800, 7)
    assert is_copy_of_preview(preview.text, long)
    assert not is_copy_of_preview(preview.text, preview.text)


def test_no_signal_is_offered_for_arguments_whose_names_do_not_fit():
    page = details(waiting(arguments=preview_of({f"name{number}": 1 for number in range(1_000)})))

    assert blocks(page) == ["May it?\n"]
    assert "more arguments than this page can show" in page


@seeded
@given(HOSTILE)
def test_shown_json_reads_back_as_it_was(text):
    data = {text: [text, "{runId}  "]}
    (inline,) = MarkdownIt().parse(as_markdown_json(preview_of(data).text))[1:-1]
    shown = "".join(each.content for each in inline.children if each.type == "code_inline")

    assert json.loads(shown) == data
    assert {each.content for each in inline.children if each.type != "code_inline"} <= {"<wbr>"}
    assert "  " not in shown
    assert "{runId}" not in shown


@seeded
@given(HOSTILE)
def test_no_text_changes_the_structure_of_the_page(text):
    def page(text):
        refusals, gate = (RefusedAnswer(ask=text, by=text, why=text, at=NOON),), ApprovalRules(approvers=(text,))
        summary = waiting(chain=text, task=text, tool=text, question=text, preview=text, gate=gate, refusals=refusals)
        ask = summary.waiting[0].replace(votes=(Vote(action="reject", by=text, reason=text, at=NOON),))
        decided = [ClosedAsk(ask=ask, outcome="rejected", at=NOON)]
        return details(summary.replace(progress=text), decided, children={text: summary})

    assert structure(page(text)) == structure(page("plain"))
    assert page(text).replace("\n", "").isprintable()


@pytest.mark.parametrize("text", ["pay: crm.refund_order", "step-2", "支払い", "Åse Berg"])
def test_an_ordinary_label_is_left_as_it_is(text):
    assert as_markdown(text) == text


@pytest.mark.parametrize("text", ["WWW.example.test", "a@example.test", "http://example.test", "_a_", "1. a", "a--b"])
def test_a_label_that_some_markdown_dialect_would_restyle_is_code(text):
    assert as_markdown(text) == f"` {text} `"


@pytest.mark.parametrize("char", ["a", "я", "支", "𠮷", '"', "`", "\n", "\U000e0041"])
def test_a_long_label_fits_temporals_limit_and_keeps_both_ends(char):
    label = as_markdown(f"task{char * 400}: crm.refund")

    assert DATA_CONVERTER.payload_converter.to_payload(label).ByteSize() <= 400
    assert label.startswith("` task")
    assert label.endswith(": crm.refund `")


@pytest.mark.parametrize(("text", "longest"), [("x" * 500, 56), ("支" * 500, 28), ("ab" + " " * 300 + "rm -rf", 56)])
def test_a_long_line_is_wrapped_and_loses_nothing(text, longest):
    (shown,) = blocks(as_markdown_block(text))

    assert shown.replace("\n", "") == text
    assert max(map(len, shown.splitlines())) == longest
