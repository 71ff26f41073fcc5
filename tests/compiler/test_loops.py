import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.schemas import limits
from support.compiling import branch, compiled, counter, task


def loops(*tasks):
    result = compiled(*tasks)
    assert result.plan
    return [finding for finding in result.findings if finding.kind == "unbounded_cycle"]


def step(name, *branches, **fields):
    return task(name, "tools", *branches, output_template="{{.}}", **fields)


def on(label, goto):
    return branch("equals", label, goto)


@pytest.mark.parametrize(
    "tasks",
    [
        [step("a", counter("a->a"), "a")],
        [step("a", "a", counter("a->a"))],
        [step("a", counter("b->a"), on("x", "b"), "end"), step("b", "a")],
        [step("a", on_failure="b"), step("b", counter("a->b"), "a")],
        [step("a", counter("a->b"), "b"), step("b", on("x", "c"), "d"), step("c", "a"), step("d", "a")],
        [step("a", counter("a->b"), "b"), step("b", counter("b->b", "a"), "b")],
        [step("a", counter("b->a"), on("x", "c"), "b"), step("c", "b"), step("b", "a")],
        [step("a", counter("a->end", when="0"), "a")],
    ],
)
def test_a_bounded_loop_gets_no_warning(tasks):
    assert not loops(*tasks)


@pytest.mark.parametrize(
    ("tasks", "route"),
    [
        ([step("a", on("x", "a"), "end")], "a -> a"),
        ([step("a", on("x", "a"), counter("a->a"))], "a -> a"),
        ([step("a", counter("a->a", "a"), "end")], "a -> a"),
        ([step("a", counter("a->end"), "a")], "a -> a"),
        ([step("s", "a"), step("a", counter("s->a"), "a")], "a -> a"),
        ([step("a", counter("a->a"), on_failure="a")], "a -> a"),
        ([step("a", counter("a->b", "c"), "b"), step("b", "a"), step("c", "a")], "a -> c -> a"),
        ([step("a", counter("a->b"), on("x", "b"), "c"), step("b", "a"), step("c", "a")], "a -> c -> a"),
        ([step("a", counter("a->b"), "b"), step("b", on("x", "b"), "a")], "b -> b"),
    ],
)
def test_an_unbounded_loop_is_named(tasks, route):
    (finding,) = loops(*tasks)
    assert f"the loop {route}," in finding.message


def test_the_longest_chain_can_be_one_loop():
    names = [f"t{number}" for number in range(limits.TASKS)]
    assert len(loops(*(step(name, names[index - 1]) for index, name in enumerate(names)))) == 1


def can_run_forever(tasks):
    """Explore every state of a run whose thresholds are all 1."""
    by_id = {one["id"]: one["transition"] for one in tasks}

    def targets(name, taken):
        found = [by_id[name]["on_failure"]]
        for option in by_id[name]["branches"]:
            if option["operator"] == "equals":
                found.append(option["goto"])
            elif option["operator"] == "default" or option["edge"] in taken:
                return [*found, option["goto"]]
        return found

    ending = set()

    def loops_from(state, trail):
        if state in trail:
            return True
        if state in ending:
            return False
        name, taken = state
        following = [(one, taken | {f"{name}->{one}"}) for one in targets(name, taken) if one in by_id]
        ending.add(state)
        return any(loops_from(one, trail | {state}) for one in following)

    return loops_from(("a", frozenset()), frozenset())


NAMES = st.sampled_from("abc")
TARGETS = st.sampled_from(["a", "b", "c", "end", "end"])
COUNTERS = st.builds(lambda source, target, goto: counter(f"{source}->{target}", goto, "1"), NAMES, NAMES, TARGETS)
BRANCHES = st.lists(COUNTERS | COUNTERS | st.builds(on, st.just("x"), TARGETS), max_size=3)
STEPS = st.tuples(BRANCHES, TARGETS, st.sampled_from([None] * 9 + ["a", "b", "c"]))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.tuples(STEPS, STEPS, STEPS))
def test_every_chain_that_can_run_forever_gets_the_warning(steps):
    tasks = [
        step(name, *branches, default, on_failure=rescue)
        for name, (branches, default, rescue) in zip("abc", steps, strict=True)
    ]
    assert loops(*tasks) or not can_run_forever(tasks)
