"""Model calls in a run: instructions, `shift`, candidates and retries."""

from support.builders import after, agent, calls, chain, chat, reply_of, task, when


async def test_an_instruction_with_a_counter_replaces_its_earlier_copy(project):
    project.model.respond = lambda _: {"content": "More."}
    loop = chat(
        system_instruction="Round {{edge_count:chat->chat}}.", branches=[after("chat->chat", 2, "end")], goto="chat"
    )
    record = await project.run(chain(loop))

    assert [message["content"] for message in record.output["messages"] if message["role"] == "system"] == ["Round 2."]


async def test_shift_fails_rather_than_drop_the_question(project):
    record = await project.run(chain(chat(config={"shift": True}), token_limit=20), "x" * 400)

    assert "shift cannot help" in record.error
    assert project.model.requests == []


async def test_a_route_fails_if_shift_cannot_keep_the_system_messages(project):
    history = [{"role": "system", "content": "x" * 100}, {"role": "user", "content": "Hi"}]
    router = task(
        "pick", "route", branches=[when("equals", "a", "end")], execute_config={"shift": True, "max_tokens": 70}
    )
    record = await project.run(chain(router, token_limit=100), history, input_type="chat_history")

    assert ("shift cannot keep" in record.error, project.model.requests) == (True, [])


async def test_a_shift_never_parts_a_call_from_its_results(project):
    turns = [{**calls({"bytes": 600}, {"bytes": 600}), "content": "x" * 400 * (turn % 3 + 1)} for turn in range(12)]
    project.model.script(*turns, {"content": "Done."})
    record = await project.run(agent({"shift": True, "max_tokens": 700}, token_limit=2000))

    assert reply_of(record) == "Done."
    assert [message["role"] for message in project.model.requests[-1].body["messages"][:2]] == ["user", "assistant"]


async def test_call_ids_that_a_server_repeats_are_made_unique(project):
    same = {"tool_calls": [{"name": "probe.work", "arguments": "{}", "id": "call_0"}]}
    project.model.script(same, same, {"content": "Done."})
    record = await project.run(agent())

    assert len({call["id"] for message in record.output["messages"] for call in message.get("callTools", ())}) == 2


async def test_the_next_candidate_is_asked_when_a_backend_lacks_the_model(project):
    project.configure(providers=("scripted", "other"))
    absent = {"error": {"status": 404, "message": "no such model"}}
    project.model.script(absent, absent, {"content": "Here."})
    record = await project.run(
        chain(chat(config={"models": ["big", "small"], "providers": ["bedrock", "scripted", "other"]}))
    )

    assert (reply_of(record), record.output["model"]) == ("Here.", "small")
    asked = [(request.provider, request.body["model"]) for request in project.model.requests]
    assert asked == [("scripted", "big"), ("other", "big"), ("scripted", "small")]


async def test_an_error_inside_a_stream_is_retried_and_its_text_is_dropped(project):
    cut = b'data: {"choices":[{"index":0,"delta":{"content":"Hel"}}]}\n\n'
    overloaded = b'data: {"error":{"type":"overloaded_error","message":"busy"}}\n\n'
    project.model.script({"raw": cut + overloaded}, {"raw": cut}, {"content": "Hello"})
    record = await project.run(chain(chat(config={"retry_policy": {"max_attempts": 3, "initial_backoff": "1ms"}})))

    assert (reply_of(record), record.usage.model_calls) == ("Hello", 3)


async def test_running_out_of_credit_makes_one_request(project):
    project.model.script({"error": {"status": 429, "message": "no credit", "code": "insufficient_quota"}})
    record = await project.run(chain(chat(config={"retry_policy": {"max_attempts": 5, "initial_backoff": "1ms"}})))

    assert "no credit" in record.error
    assert len(project.model.requests) == 1


async def test_retry_after_becomes_temporals_delay(project):
    project.model.script({"error": {"status": 429, "message": "slow down", "headers": {"Retry-After": "900"}}})
    run = await project.start(chain(chat(config={"retry_policy": {"max_attempts": 2, "initial_backoff": "1ms"}})))
    await project.notice(run, "slow down")

    (pending,) = (
        await (await project.temporal()).get_workflow_handle(run).describe()
    ).raw_description.pending_activities
    assert 890 < pending.last_failure.application_failure_info.next_retry_delay.ToSeconds() <= 900
    assert pending.maximum_attempts == 2
