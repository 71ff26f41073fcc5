"""Documents as a real framework writes them, and as nobody should."""

import copy
import json
import random
from pathlib import Path

from chainwright.activities.tools.errors import ToolError
from chainwright.activities.tools.openapi.operations import read_operations
from chainwright.activities.tools.openapi.requests import encode_request
from chainwright.activities.tools.openapi.spec import OpenApiSpec
from chainwright.runtime.settings import ServiceSettings

SHOP = Path(__file__).parents[1] / "support" / "shop.yaml"
ODD = [None, True, 0, 1.5, "", "text", [], [1], [[]], [{}], {}, {"a": 1}, {"$ref": 1}, {"$ref": "#/paths"}]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def test_a_document_with_any_part_replaced_gives_tools_or_a_tool_error():
    original, dice, requests = OpenApiSpec(SHOP.read_bytes(), "shop.yaml").data, random.Random(1), 0
    for _ in range(500):
        document = copy.deepcopy(original)
        for node, key in dice.sample([*places(document)], 3):
            node[key] = copy.deepcopy(dice.choice(ODD))
        try:
            description = OpenApiSpec(json.dumps(document).encode(), "shop.json")
            for operation in read_operations(description, "shop", ServiceSettings(spec="-")).by_name.values():
                encode_request(operation, dict.fromkeys(operation.spec.parameters["properties"], "x"))
                requests += 1
        except ToolError:
            continue
    assert requests > 2_000
