"""The arithmetic of a training run: rates, scores and power."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from samegraph.config.training import Schedule
from samegraph.monitoring.energy_meter import EnergyMeter
from samegraph.training.scoring import joined, scored


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [2, 2, 2, 2]),
        ("linear", [2, 1.5, 1, 0.5]),
        ("cosine", [2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
        ("step", [2, 2, 0.2, 0.02]),
    ],
)
def test_schedules(name, rates):
    schedule = Schedule(name, rate=2, warmup_steps=2, steps=6)
    assert [schedule.at(step) for step in range(6)] == pytest.approx([1, 2, *rates])


def test_scores_leave_out_the_padding_and_weigh_by_samples():
    logits = np.tile(-np.arange(7.0), (4, 1))
    full, short = (scored(logits, np.array(x), 1, 0.5) for x in ([0, 4, 5, 6], [0]))
    whole = joined([full, short])
    assert (whole.samples, whole.top1, whole.top5, whole.seconds) == (5, 0.4, 0.6, 3)
    assert whole.loss == pytest.approx(3 + math.log(np.exp(logits[0]).sum()))


def test_ties_and_nans_are_wrong_and_one_logit_is_two_classes():
    assert scored(np.array([[1, 1], [np.nan, 0]]), np.array([0, 0]), 0, 0).top1 == 0
    score = scored(np.array([[2.0], [-2.0]]), np.array([1, 0]), 0, 0)
    assert (score.top1, score.top5) == (1, None)
    assert score.loss == pytest.approx(math.log1p(math.exp(-2)))


def test_power_leaves_out_what_lies_between_the_stints():
    spent = {"seconds": 0.0, "joules": 0.0}

    def spend(seconds, watts):
        spent["seconds"] += seconds
        spent["joules"] += seconds * watts

    meter = SimpleNamespace(joules=lambda: spent["joules"], readings=dict)
    energy = EnergyMeter({"cpu": meter}, lambda: spent["seconds"])
    for _ in range(2):
        with energy.counting():
            spend(3, watts=100)
        spend(50, watts=7)
    energy = energy.energy("training", samples=60)
    assert (energy.seconds, energy.cpu.watts, energy.cpu.joules_per_sample) == (6, 100, 10)
