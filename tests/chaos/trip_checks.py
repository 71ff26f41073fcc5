"""Checks the logs of the `trip` chain's runs: their endings, their ledgers, their events and their sleeps."""

from collections import Counter, defaultdict
from itertools import pairwise

from .evidence import SLEEP_SECONDS, TRIP_ENDINGS, TRIP_STEPS

_PAYMENTS = ("deposit", "rest")
_IN_ORDER = [("hold", "room"), *pairwise(("hold", "car", "seat")), *pairwise(("hold", *_PAYMENTS))]
"""Pairs of steps of which the first always comes before the second."""
_REQUIRED = {
    "completes": TRIP_STEPS,
    "fails": TRIP_STEPS,
    "fails in a branch": ("hold", "car", "seat"),
    "is cancelled in a call": ("hold",),
}


class TripChecks:
    def __init__(self, evidence):
        self._evidence = evidence
        self._effects = {trip.id: defaultdict(list) for trip in evidence.trips}
        for effect in evidence.effects:
            if effect.trip in self._effects:
                self._effects[effect.trip][effect.kind].append(effect)

    @property
    def checks(self):
        return {
            "trips that did not end as planned": self._wrong_endings,
            "trips whose ledger does not balance": self._wrong_ledgers,
            "undos out of order, or of something else": self._wrong_undos,
            "events lost, or taken twice": self._wrong_payments,
            "sleeps cut short": self._short_sleeps,
        }

    @property
    def event_counts(self):
        trips = self._evidence.trips
        endings = Counter(trip.ending for trip in trips)
        starts = [call for call in self._evidence.starts if call.kind == "room"]
        return {
            **{f"trip that {ending}": endings[ending] for ending in TRIP_ENDINGS},
            "undos": sum(len(effects[f"un{name}"]) for effects in self._effects.values() for name in TRIP_STEPS),
            "cancels during a side effect": sum(
                call.trip == trip.id and call.at < trip.cancelled < effect.at
                for trip in trips
                for effect in (self._effects[trip.id]["room"] if trip.cancelled else ())
                for call in starts
            ),
            "events sent before their run started": sum(at < trip.started for trip in trips for _, at in trip.events),
            "duplicate events": sum(len(trip.events) - len(dict(trip.events)) for trip in trips),
        }

    def _wrong_endings(self):
        for trip in self._evidence.trips:
            status = ending.status if (ending := self._evidence.endings.get(trip.id)) else "gone"
            wanted = TRIP_ENDINGS[trip.ending]
            if not (status.startswith(wanted) and status.endswith("as planned" if wanted == "FAILED" else wanted)):
                yield f"{trip.id} {trip.ending}, and is {status}"

    def _wrong_ledgers(self):
        for trip in self._evidence.trips:
            effects = self._effects[trip.id]
            for name in TRIP_STEPS:
                done, undone = len(effects[name]), len(effects[f"un{name}"])
                least = name in _REQUIRED.get(trip.ending, ())
                if not least <= done <= 1 or undone != (0 if trip.ending == "completes" else done):
                    yield f"{trip.id} {trip.ending}, and {name} was done {done} and undone {undone} times"

    def _wrong_undos(self):
        for trip, effects in self._effects.items():
            for name in TRIP_STEPS:
                for done, undone in zip(effects[name], effects[f"un{name}"], strict=False):
                    if not (undone.undoes.startswith(done.receipt) and done.at < undone.at):
                        yield f"{undone.ref} undid {undone.undoes}, not {done.receipt}"
            for first, second in _IN_ORDER:
                if any(older.at < newer.at for older in effects[f"un{first}"] for newer in effects[f"un{second}"]):
                    yield f"{trip} undid {first} before {second}"

    def _wrong_payments(self):
        for trip in self._evidence.trips:
            taken = tuple(effect.amount for name in _PAYMENTS for effect in self._effects[trip.id][name])
            takes_all = trip.ending in ("completes", "fails")
            if taken != (trip.payments if takes_all else trip.payments[: len(taken)]):
                yield f"{trip.id} was sent {trip.payments}, and took {taken}"

    def _short_sleeps(self):
        for trip, effects in self._effects.items():
            for before, after in zip(effects["car"], effects["seat"], strict=False):
                if after.at - before.at < SLEEP_SECONDS:
                    yield f"{trip} slept {after.at - before.at:.2f} s"
