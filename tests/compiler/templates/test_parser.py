"""The syntax of templates."""

import pytest

from chainwright.compiler.templates import TemplateError, check, render


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a \n{{- 1 -}}\t b {{-1}}", "a1b -1"),
        ("a {{- /* }} {{ */ -}} b", "ab"),
        ('{{"}}" | print |}}{{`a\r\n\\n`}}', "}}a\n\\n"),
        (r"""{{"\u00e9\U0001F600\t\""}} {{'\''}} {{'\xff'}}""", 'é😀\t" 39 255'),
        ("{{0b11}} {{0o17}} {{0X_f}} {{+.5}} {{09.5}} {{1+2i}}", "3 15 15 0.5 9.5 (1+2i)"),
        ("{{ if 0 }}a{{ else if 0 }}b{{ else }}c{{ end }}", "c"),
        ('{{define "t"}} {{end}}{{define "t"}}a{{end}}{{block "t" 1}}{{end}}', "a"),
        ('{{(dict "é" (dict "b" 1)).é.b}}', "1"),
    ],
)
def test_valid_syntax_renders(source, expected):
    assert render(source, {}) == expected


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("{{}}", "a value is missing here"),
        ("{{/* a", "never closed with */}}"),
        ("{{/* a */ }}", "with nothing in between"),
        ("{{(1}}", "a ( is never closed"),
        ("{{1)}}", "a ) has no ( before it"),
        ('{{"a\n"}}', "not closed on its line"),
        ("{{`a}}", "` is never closed"),
        ("{{'ab'}}", "single quotes hold one character"),
        (r'{{"\d"}}', "unknown escape"),
        (r'{{"\ud800"}}', "unknown escape"),
        ("{{08}}", "bad number syntax"),
        ("{{1e999}}", "too large"),
        ("{{1 | 2}}", "must be followed by a function"),
        ('{{print"a"}}', 'unexpected "a"'),
        ("{{end}}", "closes nothing"),
        ("{{if 1}}{{else}}{{else}}{{end}}", "follows another {{else}}"),
        ("{{range 1}}{{else}}{{continue}}{{end}}", "{{continue}} can stand only inside a range"),
        ('{{if 1}}{{define "t"}}{{end}}{{end}}', "cannot stand inside another block"),
        ('{{define "t"}}a{{end}}{{define "t"}}b{{end}}', "multiple definition of t"),
        ("{{template t}}", "quoted template name"),
    ],
)
def test_a_syntax_error_names_the_problem_and_its_line(source, problem):
    with pytest.raises(TemplateError) as caught:
        check("{{/*\n*/ -}}\n{{-\n`\n`}}" + source)
    assert (caught.value.line, problem in str(caught.value)) == (5, True)
