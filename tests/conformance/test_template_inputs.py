"""Our copy of the recorded templates once more, as a task's input, which is stricter than `print`."""

import pytest

from chainwright.compiler.templates import TemplateError, render
from chainwright.schemas.values import Value
from support.cases import DIFFERENCES, OWN_FOLDER, line_cases, template_key


def parameters():
    also_in_print = {template_key(each): each["expect"] for each in DIFFERENCES["templates"]}
    listed = {line: right for group in DIFFERENCES["inputs"] for line, right in group["lines"].items()}
    for line, case in enumerate(line_cases("templates.jsonl", OWN_FOLDER, parse_int=float), 1):
        right = listed.get(line, also_in_print.get(template_key(case), case.get("expect")))
        marks = [] if right == case.get("expect") else [pytest.mark.differs]
        yield pytest.param(case, right, id=f"{line}-{case['topic']}", marks=marks)


@pytest.mark.parametrize(("case", "right"), list(parameters()))
def test_a_template_gives_a_task_what_it_gave_in_go_or_the_listed_right_value(case, right):
    dot = Value("json", case.get("data"))
    if right is None:
        with pytest.raises(TemplateError):
            render(case["template"], dot, strict=True)
    else:
        assert render(case["template"], dot, strict=True) == right
