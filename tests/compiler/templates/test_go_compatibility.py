"""Corners of the language. The expected results were recorded from Go 1.26.3 with Sprig 3.2.3."""

import pytest

from chainwright.compiler.templates import TemplateError, render
from chainwright.schemas.values import Value

DOT = Value(
    "json",
    {
        "s": "héllo wörld",
        "n": 3,
        "f": 2.5,
        "big": 1234567,
        "nul": None,
        "l": [3, "a", None],
        "m": {"a": 1, "b": {"c": "x"}, "z": ""},
    },
)

RENDERED = [
    ("{{.nul}} {{.x.y.z}} {{(.nul).a}}", "<no value> <no value> <no value>"),
    ("{{range .l}}{{.}};{{end}} {{.l}} {{toString .nul}} {{print .x}}", "3;a;<no value>; [3 a <nil>] <nil> <nil>"),
    ("{{with $v := .nul}}a{{else with .n}}{{.}}{{end}}", "3"),
    ("{{range $i := 3}}{{if eq $i 1}}{{continue}}{{end}}{{$i}}{{end}}", "02"),
    ("{{$i := 0}}{{$v := 0}}{{range $i, $v = .m}}{{end}}{{$i}}", "z"),
    ("{{if ($v := .n)}}{{$v}}{{end}}", "3"),
    ('{{if false}}{{template "absent"}}{{upper}}{{end}}ok', "ok"),
    (
        '{{define "down"}}{{if .}}{{template "down" (sub . 1)}}{{else}}done{{end}}{{end}}{{template "down" 5000}}',
        "done",
    ),
    (
        r"""{{"\xc3\xa9\101"}} {{0x1e}} {{017}} {{1_0}} {{'é'}} {{1e3}} {{0x1p-2}} {{2i}}""",
        "éA 30 15 10 233 1000 0.25 (0+2i)",
    ),
    ('{{and 0 (fail "no")}} {{or .x .nul}} {{1 | and 2}}', "0 <no value> 1"),
    ('{{eq .nul nil}} {{eq .x 1}} {{eq 1 2 (add 1)}} {{eq .l nil}} {{lt "Z" "a"}}', "true false true false true"),
    (
        '{{len .s}} {{index .s 1}} {{typeOf (index .s 1)}} {{index .m "b" "c"}} {{index .m "q"}}',
        "13 195 uint8 x <no value>",
    ),
    ('{{print 1 2 "a" 3 .x}}|{{println 1 "a"}}', "1 2a3 <nil>|1 a\n"),
    (r"""{{html .x}} {{js "<'é\u2028"}} {{urlquery "a b/é~"}}""", "&lt;no value&gt; \\u003C\\'é\\u2028 a+b%2F%C3%A9~"),
    (
        '{{printf "%d|%s|%s" "a" .x}}{{printf "" 1 .x}}',
        "%!d(string=a)|%!s(<nil>)|%!s(MISSING)%!(EXTRA int=1, <nil>)",
    ),
    (
        '{{printf "%5s|%-5s|%05s|%.2s|%q|%+q" "é" "é" "é" .s .s .s}}',
        '    é|é    |0000é|hé|"héllo wörld"|"h\\u00e9llo w\\u00f6rld"',
    ),
    (
        '{{printf "%x|% X|%#o|%b|%c|%U|%+d|%05d|%.3d" "é" "ab" 8 5 233 233 1 -42 7}}',
        "c3a9|61 62|010|101|é|U+00E9|+1|-0042|007",
    ),
    (
        '{{printf "%e|%G|%8.3f|%08.2f|%.2v|%x" .big 1e-7 .f -2.5 .big .f}}',
        "1.234567e+06|1E-07|   2.500|-0002.50|1.2e+06|0x1.4p+01",
    ),
    (
        '{{printf "%5v|%#v|%T" .m .m .l}}',
        "map[    a:    1     b:map[  "
        '  c:    x]     z:     ]|map[string]interface {}{"a":1, "b":map[string]interface {}{"c":"x"}, "z":""}'
        "|[]interface {}",
    ),
    ('{{printf "%[2]d %[1]d %[3]d|%*d|%!|%" 1 2}}', "2 1 %!d(BADINDEX)|%!d(MISSING)|%!!(MISSING)|%!(NOVERB)"),
    ('{{printf "%*d|%.*f" 4 1 1 .f}}{{printf " %.2f" .f}}', "   1|2.5 2.50"),
    ('{{repeat 2.0 "a"}}', "aa"),
    ('{{hasKey .x "a"}} {{keys .x}} {{merge .x .m}}', "false [] map[a:1 b:map[c:x] z:]"),
    (
        "{{typeOf (add 1)}} {{typeOf (int 1)}} {{typeOf (until 1)}} {{typeOf (keys .m)}} {{kindOf .x}}",
        "int64 int []int []string invalid",
    ),
    (
        "{{has 1 (list (add 1))}} {{has 3 .l}} {{has 3.0 .l}} {{has 1 .x}} {{uniq (list 1 1.0 true 1)}}",
        "false false true false [1 1 true]",
    ),
    ('{{deepEqual (splitList "," "a") (list "a")}} {{without .l nil}} {{compact .l}}', "false [3 a] [3 a]"),
    ('{{toJson (rest (list))}} {{toJson (rest (list 1))}} {{toJson (regexFindAll "z" "a" -1)}}', "null [] null"),
    ('{{merge (dict "a" 0 "b" (dict "d" 1) "z" "k") .m}}', "map[a:1 b:map[c:x d:1] z:k]"),
    ('{{mergeOverwrite (dict "a" 5 "b" 1 "z" "k") .m}}', "map[a:1 b:1 z:]"),
    (
        '{{$d := deepCopy .m}}{{$_ := set $d.b "c" 1}}{{$_ := set .m.b "d" 2}}{{$d}} {{.m}}',
        "map[a:1 b:map[c:1] z:] map[a:1 b:map[c:x d:2] z:]",
    ),
    ('{{dig "b" "q" "none" .m}} {{dict 1 2 "k"}} {{pluck "a" .m (dict)}}', "none map[1:2 k:] [1]"),
    (
        '{{upper "ßǆ"}} {{lower "İΟΣ"}} {{title "it\'s a_b 3rd éa"}} {{camelcase "fooBar_baz"}}',
        "ßǄ iοσ It'S A_b 3rd Éa FoobarBaz",
    ),
    (
        '{{snakecase "HTTPServer2go"}} {{kebabcase "a_bC d"}} {{swapcase "aB"}}',
        "http_server_2go a-b-c-d Ab",
    ),
    ("{{trunc 2 .s}}|{{len (trunc 2 .s)}}|{{print (substr 0 2 .s) (substr 2 3 .s)}}", "h�|2|hé"),
    (
        '{{trunc 2 .s | quote}} {{trunc 2 .s | toJson}} {{trunc 2 "日本"}} {{trunc -4 .s}}',
        '"h\\xc3" "h\\ufffd" �� �rld',
    ),
    (
        '{{abbrev 6 .s}} {{abbrevboth 6 9 "0123456789abcdefgh"}} {{wrap 4 "ab cd efghij k"}}',
        "hé... ...678... ab\ncd\nefghij\nk",
    ),
    (
        r'{{cat .x 1 .l}} {{quote .x "a\n"}} {{join "-" .l}} {{sortAlpha .l}} {{splitn "" 2 "abc"}}',
        '1 [3 a <nil>] "a\\n" 3-a [3 a] map[_0:a _1:bc]',
    ),
    ('{{b64dec "/w==" | b64enc}} {{b64dec "aGk"}} {{b32enc "é"}}', "/w== illegal base64 data at input byte 0 YOUQ===="),
    (
        '{{int "0x1F"}} {{int "010"}} {{int "3.0"}} {{int "3.7"}} {{int -2.9}} {{atoi "+7"}} {{float64 "1e3"}}',
        "31 8 3 0 -2 7 1000",
    ),
    ('{{add 9223372036854775807 1}} {{div -7 2}} {{mod -7 2}} {{max "4" 2.9 true}}', "-9223372036854775808 -3 -1 4"),
    (
        "{{addf 0.1 0.2}} {{divf 2 3}} {{mulf 1.1 1.1}} {{round 2.675 2}} {{round -2.5 0}} {{ceil -0.5}}",
        "0.3 0.6666666666666667 1.21 2.68 -3 -0",
    ),
    ("{{until -2}} {{untilStep 0 5 -1}} {{seq 3 1}} {{seq 1 2 6}} {{seq 0}}", "[0 -1] [] 3 2 1 1 3 5 1 0"),
    (
        r'{{toJson (list 1e21 1e20 1e-7 0.000001 "<\u2028\x01>")}} {{toPrettyJson .m}}',
        '[1e+21,100000000000000000000,1e-7,0.000001,"\\u003c\\u2028\\u0001\\u003e"]'
        ' {\n  "a": 1,\n  "b": {\n    "c": "x"\n  },\n  "z": ""\n}',
    ),
    (
        '{{fromJson "[1,"}} {{fromJson "NaN"}} {{toJson (float64 "inf")}}',
        "<no value> <no value> ",
    ),
    (
        '{{regexReplaceAll "a*" "baaé" "-"}} {{regexSplit "" "hé" -1}} {{regexSplit "," "a,b,c" 2}}',
        "-b-é- [h é] [a b,c]",
    ),
    ('{{regexReplaceAll "(?P<n>l+)" .s "$1x|${1}x|$n|$$|$"}}', "hé|llx|ll|$|$o wör|lx|l|$|$d"),
    (
        r'{{regexReplaceAll "\\s+" "a \vb\u00a0c" "\\"}} {{regexReplaceAll "[^\\w]" .s "."}}',
        "a\\\x0bb\xa0c h.llo.w.rld",
    ),
    (r'{{regexMatch "a$" "a\n"}} {{regexMatch "(?=a)" "a"}} {{regexFind "\\pL+" .s}}', "false false héllo"),
    (
        '{{dateInZone "Jan _2 15:04 MST" 1720000000 "America/New_York"}} {{htmlDate -99999999999}}',
        "Jul  3 05:46 EDT -1199-02-15",
    ),
    (
        '{{toDate "2006" "x"}} {{toDate "15:04 Z07:00" "07:08 +05:30"}} {{toDate "2006 MST" "2024 GMT"}}',
        "0001-01-01 00:00:00 +0000 UTC 0000-01-01 07:08:00 +0530 +0530 2024-01-01 00:00:00 +0000 GMT",
    ),
    (
        '{{$t := toDate "2006-01-02" "2024-01-31"}}{{$t.Weekday}} {{$t.AddDate 0 1 0 | toJson}} {{$t.Unix}}',
        'Wednesday "2024-03-02T00:00:00Z" 1706659200',
    ),
    ('{{$t := toDate "2006" "2024"}}{{((dateModify "90m" $t).Sub $t).Hours}} {{printf "%d" $t.Month}}', "1.5 1"),
    ('{{duration 60}} {{duration (int64 3725)}} {{duration "90"}} {{durationRound "49h"}}', "0s 1h2m5s 1m30s 2d"),
    (
        '{{(semver "1.2.3-a").Minor}} {{semverCompare ">=1.2" "1.10.0"}} {{(urlParse "https://h:1/p").hostname}}',
        "2 true h",
    ),
]
REFUSED = [
    "{{.nul.a}}",
    "{{range $v := list nil}}{{$v.a}}{{end}}",
    "{{range $i, $v := 3}}{{end}}",
    "{{range .n}}{{end}}",
    "{{range 2}}a{{range .x}}{{else}}{{break}}{{end}}b{{end}}",
    '{{range 2}}{{block "b" 1}}{{break}}{{end}}{{end}}',
    "{{18446744073709551615}}",
    "{{.n 1}}",
    "{{1 | .n}}",
    "{{nil}}",
    "{{eq .n 3}}",
    "{{eq .l .l}}",
    "{{lt .x 1}}",
    "{{lt true false}}",
    "{{index .l .f}}",
    '{{index .m "q" "r"}}',
    '{{slice "abc" 1}}',
    '{{repeat .n "a"}}',
    "{{2.0 | until}}",
    '{{repeat (add 1 1) "a"}}',
    "{{upper .x}}",
    "{{ternary 1 2 .n}}",
    '{{hasKey .nul "a"}}',
    '{{get (split "," "a") "_0"}}',
    "{{first .x}}",
    '{{dig "a" "q" "none" .m}}',
    "{{substr 5 2 .s}}",
    "{{divf 1 0}}",
    '{{regexFind "(" "a"}}',
]


@pytest.mark.parametrize(("source", "expected"), RENDERED)
def test_a_template_renders_as_in_go(source, expected):
    assert render(source, DOT) == expected


@pytest.mark.parametrize("source", REFUSED)
def test_a_template_fails_as_in_go(source):
    with pytest.raises(TemplateError) as caught:
        render(source, DOT)
    assert caught.value.line == 1
    assert "cannot work with" not in str(caught.value)
