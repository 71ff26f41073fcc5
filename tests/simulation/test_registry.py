import asyncio
import subprocess
import sys

import psutil
import pytest

from chainwright.activities.simulation.adapter import AdapterError, InputError
from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.runtime.project import Project
from support.rounds import record

COOLING = "SCIENTIFIC_DISCOVERY"
SOURCE = """\
import functools, os, random
from pydantic import BaseModel
from chainwright.schemas import Check, Verification
from chainwright.starter import Adapter
{top}
class Mine(Adapter):
    domain = "{domain}"
    class Inputs(BaseModel):
        size: float = 2
    def run(self, inputs):
        return {{"value": {value}}}
    def verify(self, inputs, experiment):
        return Verification(checks=[Check(name="positive", passed=experiment.outputs["value"] > 0)])
"""


@pytest.fixture
async def adapters(tmp_path):
    adapters = AdapterRegistry(Project(tmp_path))
    yield adapters
    await adapters.aclose()


@pytest.fixture
def write(tmp_path):
    def write(name="mine", domain="MINE", value="inputs.size ** 2", top="", source=SOURCE):
        (tmp_path / "adapters").mkdir(exist_ok=True)
        (tmp_path / "adapters" / f"{name}.py").write_text(source.format(domain=domain, value=value, top=top))

    return write


async def run(adapters, domain="MINE", **given):
    inputs = await adapters.normalise(domain, given)
    async with adapters.reserve(domain) as process:
        return record(await adapters.spec(domain), inputs, await process.run(inputs))


async def test_a_built_in_adapter_goes_through_a_round(adapters):
    result = await run(adapters, COOLING)

    async with adapters.reserve(COOLING) as process:
        result = result.replace(verification=await process.verify(result.inputs, result.experiment))
        result = result.replace(reproduction=await process.reproduce(result))
        proposal = await process.feedback([result], 0.01)

    assert result.level == "REPRODUCED_NUMERICAL_RESULT"
    assert proposal.changes["time_step_s"] < 10
    assert set(process.libraries) == {"python", "numpy", "scipy"}


def test_describing_and_normalising_the_built_in_adapters_loads_no_numerics(tmp_path):
    script = """
import asyncio, pathlib, sys
from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.runtime.project import Project
async def main(adapters):
    for spec in (await adapters.listing()).adapters:
        print((await adapters.spec(spec.domain)).name, len(await adapters.normalise(spec.domain, {})))
asyncio.run(main(AdapterRegistry(Project(pathlib.Path.cwd()))))
print({"numpy", "scipy"} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    assert printed.splitlines() == ["Flight 8", "Arm 8", "Cooling 9", "set()"]


@pytest.mark.usefixtures("real_children")
async def test_an_endless_computation_runs_until_it_is_cancelled_and_then_its_process_is_gone(adapters):
    others = set(psutil.Process().children())
    async with adapters.reserve(COOLING) as process:
        (child,) = set(psutil.Process().children()) - others
        ready = child.cpu_times().user
        computing = asyncio.create_task(process.run({"time_step_s": 1e-12}))
        while child.cpu_times().user < ready + 0.3 and not computing.done():
            await asyncio.sleep(0.02)
        assert computing.cancel()

        async with asyncio.timeout(60):
            while child.is_running():
                await asyncio.sleep(0.02)


async def test_a_projects_adapter_is_verified_and_reproduced_even_with_a_fixed_seed_at_import(adapters, write):
    write(top="random.seed(1)", value="inputs.size + random.random()")
    result = await run(adapters, size=3)

    async with adapters.reserve("MINE") as process:
        assert (await process.verify(result.inputs, result.experiment)).holds
        assert (await process.reproduce(result)).passed
    assert 3 < result.outputs["value"] < 4


@pytest.mark.parametrize("top", ["draw = functools.cache(random.random)", "X = random.random(); draw = lambda: X"])
async def test_chance_that_lasts_for_a_process_is_caught_by_reproduction(adapters, write, top):
    write(top=top, value="draw()")
    spec = await adapters.spec("MINE")

    async with adapters.reserve("MINE") as process:
        check = await process.reproduce(record(spec, {}, await process.run({})))

    assert not check.passed
    assert "outputs.value" in check.note


async def test_a_projects_inputs_are_refused_by_name(adapters, write):
    write()

    with pytest.raises(InputError, match=r'inputs\.sise: unknown key; did you mean "size"'):
        await adapters.normalise("MINE", {"sise": 1})


async def test_an_edit_to_shared_code_takes_effect_at_once(adapters, write):
    write(top="from . import _shared", value="_shared.VALUE")
    values = []
    for value in (1, 2):
        write("_shared", source=f"VALUE = {value}")
        values.append((await run(adapters)).outputs["value"])

    assert values == [1, 2]


async def test_the_source_digest_follows_the_adapters_file_and_shared_code_alone(adapters, write):
    digests = []
    for edit in ({}, {"name": "other", "domain": "OTHER"}, {"value": "3"}, {"name": "_shared", "source": "VALUE = 1"}):
        write(**edit)
        digests.append((await adapters.spec("MINE")).source_digest)

    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


async def test_each_broken_file_is_named_with_its_line_and_the_others_work(adapters, write):
    write()
    write("raises", top="1 / 0")
    write("lower", domain="lower")
    write("taken", domain="ROBOTICS")
    write("one", domain="TWICE")
    write("two", domain="TWICE")
    write("empty", source="")

    listing = await adapters.listing()

    assert [spec.domain for spec in listing.adapters] == ["AERONAUTICS", "MINE", "ROBOTICS", COOLING]
    expected = {
        "raises": ":5: ZeroDivisionError",
        "lower": ":6: Mine needs a `domain`",
        "taken": ":6: the domain ROBOTICS is also that of a built-in adapter",
        "one": ":6: the domain TWICE is also that of adapters/two.py:6",
        "two": ":6: the domain TWICE is also that of adapters/one.py:6",
        "empty": ": it defines no subclass of Adapter",
    }
    assert len(listing.unavailable) == len(expected)
    for name, why in expected.items():
        assert listing.unavailable[f"adapters/{name}.py"].startswith(f"adapters/{name}.py{why}")


async def test_a_domain_without_an_adapter_has_no_spec_and_no_process(adapters):
    assert await adapters.spec("NOTHING") is None
    with pytest.raises(AdapterError, match="no adapter has the domain NOTHING"):
        await run(adapters, "NOTHING")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("int(os.environ['RIG_TOKEN'])", r"^adapters/mine\.py:11: Mine\.run failed: invalid literal .*'\*\*\*'$"),
        ("os._exit(3)", "^the MINE adapter crashed: the process exited with code 3$"),
        pytest.param(
            "len(bytes(5 << 30))",
            "ran out of memory",
            marks=pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not enforce the limit"),
        ),
    ],
)
async def test_a_raise_or_a_crash_is_an_adapter_error_without_secrets(adapters, write, monkeypatch, value, message):
    monkeypatch.setenv("RIG_TOKEN", "made-up-for-this-test")
    write(value=value)

    with pytest.raises(AdapterError, match=message):
        await run(adapters)


async def test_an_adapter_gets_one_blas_thread(adapters, write, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    write(top="THREADS = os.environ['OPENBLAS_NUM_THREADS']", value="THREADS")

    assert (await run(adapters)).outputs["value"] == "1"
