"""Helpers that write a batch's input, read its results, and script a model that replies in upper case."""

import json


def jsonl(*inputs):
    return "".join(json.dumps({"input": each}) + "\n" for each in inputs).encode()


def results(ended):
    return [json.loads(line) for line in ended.out.splitlines()]


def prompt(request):
    return request.body["messages"][-1]["content"]


def asked(project):
    return [prompt(each) for each in project.model.requests]


def shout(request):
    return {"content": prompt(request).upper()}
