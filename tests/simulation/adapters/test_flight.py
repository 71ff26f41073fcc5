import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainwright.activities.simulation.adapter import InputError
from chainwright.activities.simulation.adapters.flight import Aircraft, Flight, FlightInputs
from chainwright.activities.simulation.runner import AdapterRunner
from support.rounds import failed, one_round

FLIGHT = AdapterRunner(Flight)


def fly(**inputs):
    return one_round(FLIGHT, inputs)


def test_the_defaults_give_the_known_values():
    result = fly()
    known = {
        "air_density_kg_m3": (1.00649, 5),
        "lift_coefficient": (0.36755, 5),
        "drag_n": (1137.2, 1),
        "stall_speed_m_s": (28.757, 3),
        "max_lift_to_drag": (11.858, 3),
        "glide_range_m": (23_720, -1),
    }

    assert (result.verification.holds, result.experiment.notes) == (True, ())
    assert {name: (round(result.outputs[name], digits), digits) for name, (_, digits) in known.items()} == known


@pytest.mark.parametrize(
    ("altitude", "pressure", "temperature"),
    [(11_000, 22632.1, 216.65), (20_000, 5474.89, 216.65), (32_000, 868.019, 228.65), (47_000, 110.906, 270.65)],
)
def test_the_atmosphere_is_the_standard_one(altitude, pressure, temperature):
    outputs = fly(altitude_m=altitude).outputs

    assert float(f"{outputs['air_pressure_pa']:.6g}") == pressure
    assert outputs["air_temperature_k"] == pytest.approx(temperature)


def test_a_speed_below_the_stall_fails_and_names_the_stall_speed():
    assert "stalls below 28.76 m/s" in failed(fly(airspeed_m_s=28))["above the stall"]


@pytest.mark.parametrize(
    ("inputs", "part"),
    [
        ({"airspeed_m_s": 200}, "level flight"),
        ({"airspeed_m_s": 1000}, "level flight"),
        ({"altitude_m": 24_000, "airspeed_m_s": 170}, "glide"),
    ],
)
def test_above_mach_0_6_the_model_no_longer_holds_and_verification_fails(inputs, part):
    result = fly(**inputs)

    assert list(failed(result)) == [f"{part} within the model's range"]
    assert "the model no longer holds" in result.notes[0]


def test_just_below_mach_0_6_the_model_holds():
    result = fly(airspeed_m_s=199)

    assert (result.verification.holds, result.notes) == (True, ())


def test_a_wing_that_stalls_early_glides_at_its_stall():
    result = fly(max_lift_coefficient=0.5)

    assert result.verification.holds
    assert result.outputs["max_lift_to_drag"] == pytest.approx(0.5 / (0.031 + 0.25 / 17.4358), rel=1e-5)


def test_a_negative_mass_is_refused():
    with pytest.raises(InputError, match=r"^inputs\.mass_kg: should be greater than"):
        fly(mass_kg=-1)


class ThinAir(Aircraft):
    def air(self, altitude):
        return super().air(altitude * 1.001)


class NoInducedDrag(Aircraft):
    def drag_coefficient(self, lift_coefficient):
        return super().drag_coefficient(0)


class SteadyGlide(Aircraft):
    def speed(self, altitude, lift, lift_coefficient):
        return super().speed(self.inputs.altitude_m, lift, lift_coefficient)


@pytest.mark.parametrize(
    ("aircraft", "check"), [(ThinAir, "hydrostatic balance"), (NoInducedDrag, "drag and power"), (SteadyGlide, "glide")]
)
def test_a_wrong_solver_fails_verification(aircraft, check):
    class Wrong(Flight):
        def run(self, inputs):
            return aircraft(inputs).fly()

    assert check in failed(one_round(AdapterRunner(Wrong), {}))


RANGES = FlightInputs.model_json_schema()["properties"]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.fixed_dictionaries({name: st.floats(each["minimum"], each["maximum"]) for name, each in RANGES.items()}))
def test_any_valid_aircraft_fails_nothing_but_the_stall_and_the_models_range(inputs):
    ranges = {f"{part} within the model's range" for part in ("level flight", "glide")}

    assert set(failed(fly(**inputs))) <= {"above the stall", *ranges}
