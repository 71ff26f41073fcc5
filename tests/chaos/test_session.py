import pytest
from chaos.session import FEWEST_KILLS, ChaosSession
from chaos.verifier import Verifier

pytestmark = pytest.mark.long


@pytest.mark.timeout(600)
async def test_runs_keep_every_promise_through_one_kill_of_each_kind(project_on_own_server, own_temporal):
    verifier = Verifier(
        await ChaosSession(project_on_own_server, own_temporal, seed=1, workers=2).run(runs=10, kills=FEWEST_KILLS)
    )

    assert verifier.passed, verifier.report()
