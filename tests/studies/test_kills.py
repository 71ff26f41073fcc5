import random

import pytest

from support.project import kill, until
from support.studies import bowl_source, optimization, runs_of, trials_of

pytestmark = pytest.mark.long

TRIALS, KILLS, PARALLEL = 40, 3, 2


async def test_a_study_that_is_killed_at_random_gives_the_same_trials_and_computes_none_again(project):
    project.write("adapters/bowl.py", bowl_source())
    worker, vary = await project.spawn(), {"x": [-4, 4], "y": [-5, 5], "bolts": [0, 3]}

    def request(tag, seconds):
        return optimization({"tag": tag, "seconds": seconds}, vary=vary, max_evaluations=TRIALS, parallel=PARALLEL)

    run = await project.start(request("killed", 0.02), "")
    for count in sorted(random.Random(18).sample(range(2, TRIALS - 5), KILLS)):
        await until(lambda count=count: len(runs_of(project, "killed")) >= count)
        kill(worker)
        worker = await project.spawn()
    killed, alone = await project.result(run), await project.run(request("alone", 0), "")

    trials, expected = await trials_of(project, run), await trials_of(project, alone.id)
    assert (killed.status, killed.output) == ("COMPLETED", alone.output)
    assert [(each.inputs, each.outputs, each.error) for each in trials] == [
        (each.inputs, each.outputs, each.error) for each in expected
    ]
    # Only a trial that was in flight at a kill starts again, and the record counts it. The answer runs once more.
    assert sum(each.repeats for each in trials) == killed.usage.repeated_calls <= KILLS * PARALLEL
    assert TRIALS + 1 <= len(runs_of(project, "killed")) <= TRIALS + 1 + killed.usage.repeated_calls
