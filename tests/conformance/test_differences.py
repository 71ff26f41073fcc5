"""The list of deliberate differences holds nothing that is stale."""

from support.cases import DIFFERENCES, OWN_FOLDER, chain_cases, line_cases, template_key


def test_each_chain_difference_changes_a_recorded_case_and_says_why():
    recorded = chain_cases(OWN_FOLDER)
    for name, difference in DIFFERENCES["chains"].items():
        assert difference["reason"], name
        assert difference["expect"], name
        assert [key for key, value in difference["expect"].items() if recorded[name]["expect"].get(key) == value] == []


def test_each_template_difference_changes_a_recorded_case_and_says_why():
    recorded = {template_key(case): case for case in line_cases("templates.jsonl", OWN_FOLDER)}
    for difference in DIFFERENCES["templates"]:
        assert difference["reason"], difference
        assert difference["expect"] != recorded[template_key(difference)].get("expect")


def test_each_duration_difference_changes_a_recorded_case_and_says_why():
    recorded = {case.get("duration"): case for case in line_cases("durations.jsonl", OWN_FOLDER)}
    for text, difference in DIFFERENCES["durations"].items():
        assert difference["reason"], text
        assert difference["expect"] != recorded[text].get("expect")
