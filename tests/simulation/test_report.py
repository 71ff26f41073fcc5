import asyncio
import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from chainwright.activities.simulation.adapters import built_in_adapters
from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.runtime.project import Project
from chainwright.schemas.errors import RefusedError
from chainwright.schemas.evidence import Evidence
from chainwright.schemas.simulation import Experiment
from chainwright.starter.cli.commands.report import file_name
from chainwright.starter.report.check import check_export
from chainwright.starter.report.exports import Export, ParsedPage, read_export
from support.evidence import edited, evidence_of, render, result_of
from support.rounds import InProcessRegistry
from support.simulations import COOLING, LOOPING, PHYSICAL, RIG

HOSTILE = '</script><img src=x onerror=alert(1)><!-- $\\frac{$ {{ 7*7 }} "温度" \u202e\x00'


@pytest.fixture(scope="module")
def loop():
    """A cooling loop whose first round is unstable."""
    cooling, results, tolerance = built_in_adapters()[COOLING], [], 1e-4
    inputs = cooling.normalise({"time_step_s": 50})
    while not results or results[-1].feedback:
        result = result_of(cooling.spec, len(results) + 1, inputs, cooling.run(inputs))
        checked = {"verification": cooling.verify(inputs, result.experiment), "reproduction": cooling.reproduce(result)}
        result = result.replace(**checked)
        if not (result.level and result.error <= tolerance):
            result = result.replace(feedback=cooling.feedback([*results, result], tolerance))
            inputs = {**inputs, **result.feedback.changes}
        results.append(result)
    constraints = {"max_iterations": 6, "endpoint_error_tolerance_c": tolerance}
    return evidence_of(
        results, "COMPLETED", tolerance, cooling.spec, task_type="ADAPTIVE_DISCOVERY_LOOP", constraints=constraints
    )


@pytest.fixture(scope="module")
def page(loop):
    return render(loop)


def problems(export):
    """Return the problems of a cooling export, by subject."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        outcomes = runner.run(check_export(export, InProcessRegistry(built_in_adapters()[COOLING])))
    return {outcome.subject: outcome.problems for outcome in outcomes if outcome.problems}


def numbers(value, path=()):
    """Yield the path of every number. Of a long list, yield only the middle one."""
    if isinstance(value, float):
        yield path
    elif isinstance(value, dict):
        for key in value:
            yield from numbers(value[key], (*path, key))
    elif isinstance(value, list):
        for index in range(len(value)) if len(value) < 9 else [len(value) // 2]:
            yield from numbers(value[index], (*path, index))


def text_of(html):
    return " ".join(ParsedPage(html).words)


def plot_texts(html):
    images = (base64.b64decode(source.partition(",")[2]) for source in ParsedPage(html).images)
    return [text.strip() for image in images for text in ElementTree.fromstring(image).itertext()]


def test_the_page_shows_the_verdict_the_rounds_and_their_digests(loop, page):
    last = loop.results[-1]
    expected = [
        "the objective",
        "COMPLETED",
        "the reason",
        "dT/dt",
        "REPRODUCED_NUMERICAL_RESULT",
        "unstable",
        "python 3.11.2",
    ]
    expected += [f"{last.outputs['final_temperature_c']:.6f} °C", "time_step_s: 50 →", loop.results[0].feedback.why]
    expected += [result.digest for result in loop.results]
    assert [each for each in expected if each not in text_of(page)] == []


def test_the_plots_show_the_reference_the_tolerance_and_the_unstable_round(page):
    assert {"reference", "tolerance, 0.0001", "unstable"} <= set(plot_texts(page))


@pytest.mark.parametrize("error", [0.0, 1e-320, 1e308])
def test_an_error_that_has_no_place_on_a_log_scale_is_written_out(loop, error):
    html = render(edited(loop, lambda data: data["results"][-1]["verification"].update(error=error)))
    assert f"{error:.3g}" in plot_texts(html)


def test_a_weak_check_is_labelled_weaker(loop, page):
    html = render(edited(loop, lambda data: data["results"][-1]["verification"].update(weak=True)))
    assert "Weaker evidence" in text_of(html)
    assert "weaker" not in text_of(page).lower()


@pytest.mark.parametrize("status", ["BLOCKED", "FAILED", "CANCELLED", "WAITING_APPROVAL"])
def test_a_simulation_with_no_rounds_has_a_page_that_holds(status):
    evidence = evidence_of([], status)
    html = render(evidence)
    assert re.search(f"{status}.* the reason .*No experiment", text_of(html))
    assert problems(Export(evidence, ParsedPage(html))) == {}


def test_the_numbers_of_a_failed_simulation_are_not_shown_as_its_answer(loop):
    assert "not its answer" in text_of(render(evidence_of(loop.results[:1], "FAILED", adapter=loop.adapter)))


def test_users_text_stays_text(loop):
    def attack(data):
        data["run_id"] = data["timeline"][0]["reason"] = data["results"][0]["feedback"]["why"] = HOSTILE
        data["envelope"].update(objective=HOSTILE, reason=HOSTILE, inputs={HOSTILE: HOSTILE})
        experiment = data["results"][-1]["experiment"]
        experiment.update(notes=[HOSTILE], outputs={HOSTILE: [HOSTILE]})
        experiment["series"][0].update(name="_$\\frac{$ <b>\x00", x_label=HOSTILE, y_label="$温度$")

    class Tags(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.append((tag, dict(attrs)))

    evidence, tags = edited(loop, attack), []
    Tags().feed(html := render(evidence))
    assert [attrs for tag, attrs in tags if tag == "script"] == [{"type": "application/json", "id": "evidence"}]
    assert all(attrs["src"].startswith("data:") for _, attrs in tags if "src" in attrs)
    assert not any(name == "href" or name.startswith("on") for _, attrs in tags for name in attrs)
    assert any("default-src 'none'" in attrs.get("content", "") for _, attrs in tags)
    assert HOSTILE[:-2] + "\\u202e\\u0000" in text_of(html)
    assert {"_$\\frac{$ <b>\\x00", "$温度$"} <= set(plot_texts(html))
    assert Evidence.model_validate_json(ParsedPage(html).data) == evidence


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["json", "html"])
def test_an_export_holds_however_it_was_saved(loop, page, tmp_path, form, encoding):
    (path := tmp_path / "export").write_text(
        page if form == "html" else loop.model_dump_json(), encoding, newline="\r\n"
    )
    assert read_export(path).evidence == loop
    assert problems(read_export(path)) == {}


def test_every_doctored_number_of_a_round_is_caught(loop):
    data = loop.model_dump(mode="json")
    paths = [
        *numbers(data["results"][-1], ("results", -1)),
        *numbers(data["results"][0]["feedback"], ("results", 0, "feedback")),
    ]
    paths += [("tolerance",), *numbers(data["envelope"], ("envelope",))]
    assert len(paths) > 25

    def nudged(path):
        def edit(data):
            for step in path[:-1]:
                data = data[step]
            data[path[-1]] = data[path[-1]] * 1.001 + 1e-9

        return edited(loop, edit)

    assert [path for path in paths if not problems(Export(nudged(path)))] == []


def drop_the_last_round(data):
    data["results"].pop()
    data["envelope"]["result_references"].pop()
    data["reported"] = data["results"][-1]["id"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (drop_the_last_round, "it is COMPLETED, but"),
        (lambda data: data["envelope"]["result_references"].reverse(), "result_references"),
        (lambda data: data["envelope"].update(status="FAILED"), "timeline"),
        (lambda data: data["envelope"].update(reason="round 3: verified, error 1e-12"), "error in the reason"),
        (lambda data: data["envelope"].update(approval_requirements=["safety"]), "without the approval"),
        (lambda data: data["envelope"]["constraints"].update(max_iterations=1), "not within the envelope"),
        (lambda data: data.update(tolerance=None), "tolerance"),
        (lambda data: data.update(reported=data["results"][0]["id"]), "last round"),
        (lambda data: data["results"][-1].update(verification=None), "not verified"),
        (lambda data: data["results"][-1].update(adapter_version="0"), "made by"),
        (lambda data: data["results"][-1]["experiment"].update(notes=["k = 0.5"]), "notes"),
        (lambda data: data["results"][0]["verification"]["checks"][0].update(passed=True), "passed"),
        (lambda data: data["results"][0]["feedback"].update(why="the error was 0"), "feedback.why"),
    ],
)
def test_a_doctored_claim_is_caught(loop, edit, expected):
    assert expected in str(problems(Export(edited(loop, edit))))


def test_a_wrong_digest_is_caught(loop):
    wrong = loop.results[0].replace(digest="0" * 64)
    assert list(problems(Export(loop.replace(results=(wrong, *loop.results[1:]))))) == ["round 1"]


@pytest.mark.parametrize(("old", "new"), [("<dd>20.07", "<dd>21.07"), ("base64,", "base64,AAAA")])
def test_a_page_that_shows_other_than_its_data_is_caught(loop, page, old, new):
    assert list(problems(Export(loop, ParsedPage(page.replace(old, new, 1))))) == ["page"]


@pytest.mark.parametrize("text", ["", "[]", '{"objective": "x"}', "<p>Hello", "[" * 100_000, "\x89PNG\x00"], ids=len)
def test_another_kind_of_file_is_refused(tmp_path, text):
    (path := tmp_path / "other").write_text(text, "latin-1")
    with pytest.raises(RefusedError, match="other is not an evidence file"):
        read_export(path)


async def rig_outcome(folder, settings, inputs, **options):
    if settings:
        (folder / "adapters").mkdir()
        (folder / "adapters/rig.py").write_text(RIG.replace("SETTINGS", settings))
    spec = built_in_adapters()[COOLING].spec.replace(domain="RIG", name="Rig", version="1")
    evidence = evidence_of([result_of(spec, 1, inputs, Experiment(outputs={"answer": 42.5}))], "CANCELLED")
    adapters = AdapterRegistry(Project(folder))
    try:
        return (await check_export(Export(evidence), adapters, **options))[0]
    finally:
        await adapters.aclose()


async def test_an_adapter_with_side_effects_is_never_run(tmp_path):
    assert "acts on the world" in (await rig_outcome(tmp_path, PHYSICAL, {})).problems[0]
    assert not (tmp_path / "calls.jsonl").exists()


async def test_a_computation_that_never_ends_is_stopped(tmp_path):
    assert "stopped after 0.2 s" in (await rig_outcome(tmp_path, LOOPING, {"hold_at": 1}, seconds=0.2)).problems[0]


async def test_evidence_does_not_hold_where_its_adapter_is_missing(tmp_path):
    assert "no adapter here" in (await rig_outcome(tmp_path, None, {})).problems[0]


def test_any_id_gives_a_plain_file_name_of_its_own():
    names = {file_name(run_id, ".html") for run_id in ("a-b", "a/b", "../a b", "温度", "速度", "x" * 200)}
    assert len(names) == 6
    assert all(re.fullmatch(r"report-[\w-]{1,90}\.html", name, re.ASCII) for name in names)
