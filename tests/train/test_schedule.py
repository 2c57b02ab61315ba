import math

import pytest

from nerv_torch.recipe.schema import Halving
from nerv_torch.train.schedule import Schedule, Score


def follow(scores, **rules):
    """Each epoch's learning rate and whether it was kept, until the schedule stops."""
    schedule, seen = Schedule(1.0, Score(10.0, 0.0)), []
    for score in scores:
        lrate = schedule.lrate
        seen.append((pytest.approx(lrate), schedule.judge(Score(*score), Halving(**rules))))
        if schedule.finished:
            break
    return seen


def test_nervs_schedule():
    accuracies = [40, 40.1, 39, 45, 46, 46.4, 47, 47.2, 47.25, 99]
    seen = follow((1.0, accuracy) for accuracy in accuracies)
    assert seen == [(1, True), (1, True), (1, False), *[(1, True)] * 3, (0.6, True), (0.36, True), (0.216, True)]


def test_it_stops_at_max_iter():
    assert len(follow((1.0, accuracy) for accuracy in range(1, 50))) == 20


def test_the_loss_as_criterion():
    seen = follow([(5, 9), (4.99, 1), (5.5, 99), (1, 99)], criterion="loss", min_halving=1)
    assert seen == [(1, True), (1, True), (0.6, False)]


def test_a_loss_that_is_not_finite_lowers_the_rate_and_three_in_a_row_stop():
    seen = follow([(math.nan, None), (1, 50), (math.inf, 99), (math.nan, None), (math.nan, None), (1, 60)])
    assert seen == [(1, False), (0.6, True), (0.6, False), (0.36, False), (0.216, False)]
