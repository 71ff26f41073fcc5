import pytest
from chaos.judge import Judge
from chaos.session import FEWEST_KILLS, Session

pytestmark = pytest.mark.long


@pytest.mark.timeout(600)
async def test_runs_keep_every_promise_through_one_kill_of_each_kind(project_on_own_server, own_temporal):
    judge = Judge(
        await Session(project_on_own_server, own_temporal, seed=1, workers=2).run(runs=10, kills=FEWEST_KILLS)
    )

    assert judge.passed, judge.report()
