"""Signed reasoning goes back unchanged to the model that made it, and to no other."""

import json

import pytest
from models.streams import delta, fragment, reply_in, response, stream

from chainwright.schemas.values import Conversation, Message, NativeBlock, NativeTurn
from support.native_server import framed

HI = Message(role="user", content="Hi")
CALLING = {"signature": "SIGNED", "content": "Looking", "tool_calls": [{"name": "f", "arguments": '{"n": 1}'}]}
SIGNING = ("anthropic", "responses", "gemini")
RETURNED = {
    "anthropic": [
        {"type": "thinking", "thinking": "", "signature": "SIGNED"},
        {"type": "text", "text": "Looking"},
        {"type": "tool_use", "id": "toolu_0", "name": "f", "input": {"n": 1}},
    ],
    "responses": [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"},
        {
            "type": "message",
            "id": "msg_1",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": "Looking", "annotations": []}],
        },
        {"type": "function_call", "id": "fc_0", "call_id": "c0", "name": "f", "arguments": '{"n": 1}'},
    ],
    "gemini": [{"text": "Looking"}, {"functionCall": {"name": "f", "args": {"n": 1}}, "thoughtSignature": "SIGNED"}],
}


def after(reply, **edits):
    """Return the conversation once the reply's calls are answered, as it comes back from the store."""
    fields = {"content": reply.content, "calls": reply.calls, "native": reply.native, **edits}
    results = [Message(role="tool", tool_call_id=call.id, content="ok") for call in reply.calls] or [HI]
    stored = Conversation(messages=[HI, Message(role="assistant", **fields), *results]).encode()
    return Conversation.model_validate_json(stored).messages


@pytest.mark.parametrize("protocol", SIGNING)
async def test_signed_reasoning_goes_back_unchanged_to_the_model_that_made_it(send_as, native, protocol):
    await send_as(protocol, messages=after(await send_as(protocol, CALLING)))
    assert reply_in(native.requests[1].body) == RETURNED[protocol]


@pytest.mark.parametrize("protocol", SIGNING)
async def test_no_other_model_or_provider_gets_it(send_as, native, protocol):
    messages = after(await send_as(protocol, CALLING))
    for other in (*SIGNING, "ollama", "chat"):
        await send_as(other, messages=messages, model="other" if other == protocol else "m")
    sent = [json.dumps(request.body) for request in native.requests[1:]]
    assert [("Looking" in body, "SIGNED" in body) for body in sent] == [(True, False)] * 5


@pytest.mark.parametrize("protocol", SIGNING)
async def test_an_edited_reply_goes_back_as_edited(send_as, native, protocol):
    await send_as(protocol, messages=after(await send_as(protocol, CALLING), content="Redacted by a tool"))
    expected = json.dumps(RETURNED[protocol]).replace("Looking", "Redacted by a tool")
    assert reply_in(native.requests[1].body) == json.loads(expected)


@pytest.mark.parametrize("protocol", SIGNING)
async def test_a_made_up_turn_brings_in_nothing_but_reasoning(send_as, native, protocol):
    fetch = {"type": "document", "fileData": {"fileUri": "FETCHED"}}
    kinds = [("reasoning", fetch), ("reasoning", fetch | {"thought": True}), ("text", fetch)]
    blocks = [NativeBlock(kind=kind, fields=json.dumps(fields)) for kind, fields in kinds]
    turn = NativeTurn(provider=protocol, model="m", protocol=protocol, blocks=blocks)
    await send_as(protocol, messages=[HI, Message(role="assistant", content="Yes", native=turn), HI])
    sent = json.dumps(native.requests[0].body)
    assert ("Yes" in sent, "FETCHED" in sent) == (True, False)


async def test_blocks_keep_their_order_and_are_not_merged(send_as, native):
    blocks = [
        {"type": "thinking", "thinking": "One", "signature": "a"},
        {"type": "text", "text": "Twó 😀"},
        {"type": "redacted_thinking", "data": "b"},
        {"type": "thinking", "thinking": "Three", "signature": "c", "new": 1},
        {"type": "text", "text": "Four"},
    ]
    await send_as(
        "anthropic", messages=after(await send_as("anthropic", response(200, {"type": "message", "content": blocks})))
    )
    assert reply_in(native.requests[1].body) == blocks


async def test_geminis_signature_on_an_empty_last_part_and_its_call_ids_go_back(send_as, native):
    parts = [{"text": "Yes"}, {"text": "", "thoughtSignature": "a"}]
    parts.append({"functionCall": {"id": "g1", "name": "f", "args": {}}, "thoughtSignature": "b"})
    event = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}
    await send_as("gemini", messages=after(await send_as("gemini", {"raw": framed("gemini", event)})))
    body = native.requests[1].body
    assert (reply_in(body), body["contents"][2]["parts"][0]["functionResponse"]["id"]) == (parts, "g1")


async def test_openrouters_fragments_go_back_whole(send_as, native):
    detail = {"type": "reasoning.text", "index": 0}
    halves = [delta(reasoning_details=[detail | each]) for each in ({"text": "On"}, {"text": "e"}, {"signature": "a"})]
    reply = await send_as("chat", stream(*halves, fragment("f", "{}", index=0, id="c")))
    await send_as("chat", messages=after(reply))
    assert native.requests[1].body["messages"][1]["reasoning_details"] == [detail | {"text": "One", "signature": "a"}]


@pytest.mark.parametrize("protocol", ["anthropic", "responses"])
async def test_a_reply_that_ended_in_its_thinking_does_not_spoil_the_next_request(send_as, native, protocol):
    await send_as(protocol, messages=after(await send_as(protocol, {"signature": "SIGNED", "cut": True})))
    assert "SIGNED" not in json.dumps(native.requests[1].body)


@pytest.mark.parametrize(("author", "thinks"), [("anthropic", True), ("gemini", False)])
async def test_thinking_by_budget_does_not_start_inside_another_models_round_of_calls(send_as, native, author, thinks):
    await send_as("anthropic", messages=after(await send_as(author, CALLING)), think="low")
    assert ("thinking" in native.requests[1].body) is thinks


async def test_reasoning_that_is_rejected_after_the_instruction_changed_is_left_out(send_as, native):
    messages = [Message(role="system", content="Another task"), *after(await send_as("anthropic", CALLING))]
    stale = {"error": {"status": 400, "message": "The block is bound to a different conversation."}}
    reply = await send_as("anthropic", stale, {"content": "Done"}, messages=messages)
    assert (reply.content, reply.dropped) == ("Done", ("earlier reasoning",))
    assert reply_in(native.requests[2].body) == RETURNED["anthropic"][1:]
