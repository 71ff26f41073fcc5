"""Malformed OpenAPI documents never cause an unexpected exception."""

import copy
import json
import random
from pathlib import Path

from chainwright.activities.tools.errors import ToolError
from chainwright.activities.tools.openapi.operations import read_operations
from chainwright.activities.tools.openapi.requests import encode_request
from chainwright.activities.tools.openapi.spec import OpenApiSpec
from chainwright.runtime.settings import ServiceSettings

SHOP = Path(__file__).parents[2] / "support" / "shop.yaml"
REPLACEMENTS = [None, True, 0, 1.5, "", "text", [], [1], [[]], [{}], {}, {"a": 1}, {"$ref": 1}, {"$ref": "#/paths"}]


def locations(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from locations(node[key])


def test_a_document_with_any_part_replaced_gives_tools_or_a_tool_error():
    original, rng, requests = OpenApiSpec(SHOP.read_bytes(), "shop.yaml").data, random.Random(1), 0
    for _ in range(500):
        document = copy.deepcopy(original)
        for node, key in rng.sample([*locations(document)], 3):
            node[key] = copy.deepcopy(rng.choice(REPLACEMENTS))
        try:
            spec = OpenApiSpec(json.dumps(document).encode(), "shop.json")
            for operation in read_operations(spec, "shop", ServiceSettings(spec="-")).by_name.values():
                encode_request(operation, dict.fromkeys(operation.spec.parameters["properties"], "x"))
                requests += 1
        except ToolError:
            continue
    assert requests > 2_000
