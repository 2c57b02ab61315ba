import pytest
import torch
from torch.optim import lr_scheduler

from nerv_torch.optim import SCHEDULE_TYPES


def torchs(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.4)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("name", "options", "peer"),
    [
        ("one_cycle", {}, lambda o: lr_scheduler.OneCycleLR(o, 0.4, 25, cycle_momentum=False)),
        ("cosine", {"final": 0.1}, lambda o: lr_scheduler.CosineAnnealingLR(o, 25, 0.04)),
        ("constant", {"warmup": 5}, lambda o: lr_scheduler.LinearLR(o, 0.2, total_iters=4)),
        ("constant", {"warmup": 0.2}, lambda o: lr_scheduler.LinearLR(o, 0.2, total_iters=4)),
        ("exp", {"a": 0.81, "b": 2}, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        ("discexp", {"a": 0.5, "b": 7}, lambda o: lr_scheduler.StepLR(o, 7, 0.5)),
        ("caffe_poly", {"a": 20, "b": 2}, lambda o: lr_scheduler.PolynomialLR(o, 20, 2)),
        ("manual", {"boundaries": [3, 9], "factors": [1, 0.1, 0.01]}, lambda o: lr_scheduler.MultiStepLR(o, [4, 10])),
    ],
)
def test_a_schedule_gives_torchs_rates(name, options, peer):
    schedule = SCHEDULE_TYPES[name](**options)
    assert [schedule(0.4, step, 25) for step in range(25)] == pytest.approx(torchs(peer, 25))


def test_the_schedules_that_torch_lacks():
    assert SCHEDULE_TYPES["poly"](a=0.5, b=2)(0.9, 4, 100) == pytest.approx(0.1)
    assert [SCHEDULE_TYPES["linear"](a=0.1, b=0.25)(1, done, 100) for done in (5, 9)] == [0.5, 0.25]
    assert [SCHEDULE_TYPES["cosine"](warmup=4)(2, done, 12) for done in (0, 3, 8, 12)] == pytest.approx([0.5, 2, 1, 0])
