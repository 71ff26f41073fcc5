"""Requests that the client refuses."""

import pytest

from chainwright.schemas import RefusedError
from support.simulations import COOLING, request


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"objective": ""}, "objective"),
        ({"resource_budget": {"max_attempts": 9}}, "max_attempts"),
        ({"inputs": {"time_stepp_s": 1}}, "time_stepp_s"),
        ({"inputs": {"duration_s": float("nan")}}, "duration_s|NaN"),
        ({"inputs": {"initial_temperature_c": -300}}, "initial_temperature_c"),
        ({"domain": "AERONAUTICS", "inputs": {"mass_kg": -1}}, "mass_kg"),
        ({"authorized_principal": "someone else"}, "authorized_principal"),
        ({"network_scope": "elsewhere"}, "network_scope"),
        ({"task_type": "ADAPTIVE_DISCOVERY_LOOP", "domain": "ROBOTICS"}, "SCIENTIFIC_DISCOVERY"),
        ({"task_type": "ADAPTIVE_DISCOVERY_LOOP", "constraints": {"max_iterations": 7}}, "max_iterations"),
        ({"constraints": {"endpoint_error_tolerance_c": 1e-9}}, "endpoint_error_tolerance_c"),
        ({"constraints": {"endpoint_error_tolerence_c": 1}}, 'did you mean "endpoint_error_tolerance_c"'),
        ({"constraints": {"tolerance": 1}}, "constraints.tolerance; use one of: endpoint_error_tolerance_c"),
        ({"constraints": {"duration_s": 1}}, "belongs in inputs"),
        ({"method": "rk4"}, '"method" would have no effect where it is'),
        ({"constraints": {"max_iterations": 3}}, 'set task_type to "ADAPTIVE_DISCOVERY_LOOP"'),
        ({"domain": "AERONAUTICS", "constraints": {"max_drag_n": 500}}, "nothing would enforce constraints.max_drag_n"),
        ({"task_type": "ADAPTIVE_DISCOVERY"}, 'did you mean "ADAPTIVE_DISCOVERY_LOOP"'),
        ({"task_type": "adaptive discovery loop"}, 'did you mean "ADAPTIVE_DISCOVERY_LOOP"'),
        ({"task_type": "OPTIMIZE", "constraints": {"minimize": "drag_n"}}, "nothing would enforce"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_request_is_refused_before_anything_starts(project, fields, named):
    with pytest.raises(RefusedError, match=named):
        await project.client.start(request(COOLING) | fields)
    assert not project.store.exists()
