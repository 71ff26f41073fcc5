"""The plugin leaves the user's worker as it was, and starts and stops with it."""

import base64
import os
import pickle
from collections.abc import Sequence

import pytest
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import RawValue
from temporalio.converter import CompositePayloadConverter, DataConverter, EncodingPayloadConverter, PayloadCodec
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from chainwright.schemas import RefusedError, UnavailableError
from chainwright.starter import ChainwrightPlugin
from support.own_worker import own, ship

SHIP = {"id": "ship", "tool": "activities.ship", "with": {"parcel": {"kilograms": "{{.input}}"}}}


class Pickles(EncodingPayloadConverter):
    encoding = "binary/pickle"

    def to_payload(self, value):
        return Payload(metadata={"encoding": b"binary/pickle"}, data=pickle.dumps(value))

    def from_payload(self, payload, type_hint=None):
        return pickle.loads(payload.data)


class OnlyPickles(CompositePayloadConverter):
    def __init__(self):
        super().__init__(Pickles())


class StrictCodec(PayloadCodec):
    """It fails on a payload that it did not encode."""

    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"own"}, data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        assert {each.metadata["encoding"] for each in payloads} <= {b"own"}
        return [Payload.FromString(each.data[::-1]) for each in payloads]


class Recorder(Interceptor):
    def __init__(self):
        self.seen = []

    def intercept_activity(self, next):  # noqa: A002
        seen = self.seen

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):  # noqa: A002
                seen.append(activity.info().activity_type)
                return await super().execute_activity(input)

        return Inbound(next)


async def test_the_users_converter_codec_and_interceptors_cover_their_own_work_only(idle_app, project, monkeypatch):
    monkeypatch.setenv("CHAINWRIGHT_ENCRYPTION_KEYS", base64.b64encode(os.urandom(32)).decode())
    app, recorder, converter = idle_app, Recorder(), DataConverter(OnlyPickles, StrictCodec())

    @activity.defn(dynamic=True)
    async def anything(arguments: Sequence[RawValue]) -> None:
        raise AssertionError("one of the engine's activities came here")

    await app.connect([ship], data_converter=converter)
    await app.work(interceptors=[recorder], activities=[ship, own, anything])
    app.chain(SHIP, {"id": "tell", "set": "Shipped {{.ship.kilograms}} kg for {{var:who}}"})

    assert await app.run(2.5, id=project.queue, vars={"who": "Lovelace"}) == "Shipped 2.5 kg for Lovelace"
    assert await (await app.start("Unrelated", False)).result() == "own"
    with pytest.raises(WorkflowFailureError) as raised:
        await (await app.start("Unrelated", True)).result()

    assert raised.value.cause.cause.type == "TimeoutError"
    assert (app.client.data_converter, recorder.seen) == (converter, ["ShipOrder", "own", "own"])
    assert (await project.client.show(project.queue)).vars["who"] == "Lovelace"
    listed = app.client.list_workflows(f"TaskQueue STARTS_WITH '{project.queue}'")
    events = [event.SerializeToString() async for history in listed.map_histories() for event in history.events]
    assert (len(events) > 30, [each for each in events if b"Lovelace" in each]) == (True, [])


async def test_a_codec_without_chainwrights_key_is_refused_unless_that_is_meant(idle_app):
    app, converter = idle_app, DataConverter(payload_codec=StrictCodec())
    await app.connect(data_converter=converter)
    with pytest.raises(RefusedError, match="set CHAINWRIGHT_ENCRYPTION_KEYS"):
        app.worker()

    await app.connect(data_converter=converter, allow_unencrypted=True)
    await app.work()
    app.chain(SHIP)
    assert await app.run(1) == {"kilograms": 1}


async def test_the_engines_task_queue_is_refused(idle_app, project):
    with pytest.raises(RefusedError, match="a task queue of their own"):
        idle_app.worker(task_queue=project.queue)


async def test_it_can_be_given_to_the_worker_alone(idle_app, project):
    idle_app.client = await Client.connect(idle_app.address)
    await idle_app.work(plugins=[ChainwrightPlugin(project.root, tools=[ship])])
    idle_app.chain(SHIP)

    assert await idle_app.run(1) == {"kilograms": 1}


async def test_the_workers_of_one_client_share_the_engine_until_the_last_has_stopped(idle_app):
    app = idle_app
    app.chain(SHIP)
    async with app.worker(task_queue=f"{app.queue}-first"):
        await app.work(activities=[])
        await app.work(task_queue=f"{app.queue}-shipping", workflows=[], activities=[ship])
        assert await app.run(1) == {"kilograms": 1}

    assert await app.run(2) == {"kilograms": 2}


async def test_a_store_that_cannot_be_opened_stops_the_worker_with_its_error(idle_app, project):
    project.configure(store=str(project.write("a-file", "") / "store"))
    await idle_app.connect()

    with pytest.raises(UnavailableError, match="a-file"):
        async with idle_app.worker():
            await (await idle_app.call()).result()
