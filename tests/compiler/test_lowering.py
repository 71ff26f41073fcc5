import pytest

from chainwright.schemas.formats.chain import ExecuteConfig, TaskDefinition
from chainwright.schemas.plan import Branch, DataTemplate, ModelUse, RetryRules, Task, ToolName, ToolScope
from support.compiling import compiled, counter, task


def lowered(handler="noop", *branches, **fields):
    return compiled(task("a", handler, *branches, **fields)).require().tasks[0]


def test_null_means_not_given():
    nulls = {field.alias or name: None for name, field in TaskDefinition.model_fields.items()}
    definition = {**nulls, "id": "a", "handler": "noop", "execute_config": dict.fromkeys(ExecuteConfig.model_fields)}
    assert compiled(definition, token_limit=None, debug=None).require().tasks == (Task(id="a", handler="noop"),)


def test_empty_text_and_limits_below_one_mean_not_given():
    texts = dict.fromkeys(["input_var", "prompt_template", "with", "print", "eval", "system_instruction"], "")
    config = {"model": "", "max_tokens": 0, "retry_policy": {"max_attempts": -1, "initial_backoff": "0s"}}
    result = lowered(**texts, timeout="-1s", input_max_bytes=-1, retry_on_failure=-1, execute_config=config)
    assert result == Task(id="a", handler="noop")


def test_the_chain_keeps_its_own_fields():
    plan = compiled(task("a"), description="d", debug=True, token_limit=9).require()
    assert (plan.id, plan.description, plan.debug, plan.token_limit) == ("chain", "d", True, 9)


def test_model_settings_are_merged_and_times_become_seconds():
    policy = {"max_attempts": 3, "initial_backoff": "250ms", "max_backoff": 2 * 10**9, "rate_limit_min_wait": "1m"}
    policy |= {"jitter": 7, "fallback_model_id": "small", "fallback_after": 2}
    config = {"model": "a", "models": [" ", None, "b"], "providers": ["p"], "temperature": 0, "retry_policy": policy}
    assert lowered("chat_completion", execute_config={**config, "think": "low", "shift": True}).model == ModelUse(
        models=("a", "b"),
        providers=("p",),
        temperature=0,
        think="low",
        shift=True,
        retry=RetryRules(
            max_attempts=3,
            initial_backoff=0.25,
            max_backoff=2,
            jitter=1,
            rate_limit_min_wait=60,
            fallback_model="small",
            fallback_after=2,
        ),
    )


@pytest.mark.parametrize(("written", "cap"), [(5, 5), (" 5 ", 5), ("", None), ("{{var:n}}", "{{var:n}}"), ("-1", "-1")])
def test_max_tokens_stays_text_only_if_it_is_no_number(written, cap):
    assert lowered(execute_config={"max_tokens": written}).model.max_tokens == cap


@pytest.mark.parametrize(("written", "selection"), [(None, None), ([], ()), (["*", "!crm"], ("*", "!crm"))])
def test_no_tool_list_differs_from_an_empty_one(written, selection):
    assert lowered(execute_config={"tools": written}).scope.selection == selection


def test_args_reach_any_handler_but_only_a_tools_task_has_a_tool():
    call = {"name": "crm", "tool_name": "find", "args": {"k": "v"}}
    assert lowered("tools", tools=call).tool == ToolName(provider="crm", name="find")
    executor = lowered("execute_tool_calls", tools=call)
    assert (executor.tool, executor.scope) == (None, ToolScope(args={"k": "v"}))


def test_branches_are_normalised():
    assert lowered("noop", counter("a->a", when=" 3 "), "").branches == (
        Branch(operator="edge_traversed_at_least", when="3", edge="a->a"),
        Branch(operator="default"),
    )


@pytest.mark.parametrize("shape", [{}, [], 0, False, {"a": [None, "", 1.5]}])
def test_with_keeps_its_shape(shape):
    assert lowered(with_=shape).input_template == DataTemplate(shape=shape)
