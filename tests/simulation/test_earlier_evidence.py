"""Evidence of completed tasks, as the first revision of verification made it. It is never made again."""

import json
import lzma
import shutil
from pathlib import Path

from chainwright.activities.simulation.registry import AdapterRegistry
from chainwright.runtime.project import Project
from chainwright.schemas.evidence import Evidence
from chainwright.starter.report.check import check_export
from chainwright.starter.report.exports import Export

EARLIER = Path(__file__).with_name("earlier")


async def test_earlier_evidence_holds_unless_todays_checks_fail_it_or_it_was_changed(tmp_path):
    stored = json.loads(lzma.decompress((EARLIER / "evidence.json.xz").read_bytes()))
    for name in ("fit", "halving"):
        stored[f"understated {name}"] = changed = json.loads(json.dumps(stored[name]))
        changed["results"][0]["verification"]["error"] /= 10
    shutil.copytree(EARLIER, tmp_path / "adapters")
    adapters, problems = AdapterRegistry(Project(tmp_path)), {}
    try:
        for name, data in stored.items():
            outcomes = await check_export(Export(Evidence.model_validate(data)), adapters)
            problems[name] = " ".join(problem for outcome in outcomes for problem in outcome.problems)
    finally:
        await adapters.aclose()

    assert "fails today's: level flight within the model's range" in problems.pop("mach 3")
    assert "fails today's: step halving" in problems.pop("small output")
    assert "verification.error is recorded as" in problems.pop("understated fit")
    assert "its error is understated" in problems.pop("understated halving")
    assert problems == dict.fromkeys(("no tolerance", "fit", "flight", "clipped", "halving"), "")
