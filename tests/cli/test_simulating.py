"""A simulation task through the real command, from its file to its report."""

import math

import pytest

from support.simulations import COOLING, request

pytestmark = pytest.mark.long


async def test_a_loggers_file_is_fitted_reported_and_checked(cli, project):
    project.write("task.json", request(COOLING, inputs={"method": "rk4", "time_step_s": 1}))
    rows = [f"{t};{27 + 60 * math.exp(-0.02 * t):.2f}".replace(".", ",") for t in range(0, 300, 10)]
    (project.root / "log 1.csv").write_text("\r\n".join(["Time (s);Temperature (°C)", *rows]), encoding="utf-16")

    record = (await cli("run", "task.json", "--measurements", "log 1.csv", "--json")).json
    assert (record["status"], record["envelope"]["status"]) == ("COMPLETED", "COMPLETED")
    assert record["output"]["cooling_rate_per_s"] == pytest.approx(0.02, rel=1e-3)

    await cli("report", record["id"], "--output", "page.html")
    await cli("report", "--check", "page.html")
    evidence = (await cli("report", record["id"], "--json")).json
    evidence["results"][0]["experiment"]["outputs"]["final_temperature_c"] += 0.001
    project.write("doctored.json", evidence)
    await cli("report", "--check", "doctored.json", code=1)


async def test_a_bad_task_is_refused_by_run_and_by_validate_with_its_field(alone):
    (alone.folder / "task.yaml").write_text("objective: Fly\ndomain: AERONAUTICS\ninputs: {mass_kg: -1}\n")

    assert "mass_kg" in (await alone("run", "task.yaml", code=2)).err
    assert "mass_kg" in (await alone("validate", "task.yaml", code=2)).out
    assert list(alone.folder.iterdir()) == [alone.folder / "task.yaml"]
