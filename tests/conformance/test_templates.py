import pytest

from chainwright.compiler.templates import TemplateError, render
from chainwright.schemas.values import Value
from support.cases import template_parameters


@pytest.mark.parametrize("case", list(template_parameters()))
def test_a_template_renders_as_it_did_in_go(case):
    dot = Value("json", case.get("data"))
    if case.get("error"):
        with pytest.raises(TemplateError):
            render(case["template"], dot)
    else:
        assert render(case["template"], dot) == case["expect"]
