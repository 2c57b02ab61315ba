"""NERV's schedule: validate after each epoch, drop a worse one, and lower the learning rate once gains are small.

Without its halving, every epoch whose loss is finite is kept, and the run has `max_iter` of them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import msgspec

from ..recipe.schema import Halving

MAX_DIVERGENCES = 3


class Score(NamedTuple):
    loss: float  # for each frame
    accuracy: float | None  # per cent; None where the loss has no classes


class Schedule(msgspec.Struct):
    """The whole state of the schedule, which a checkpoint stores."""

    lrate: float
    best: Score
    best_epoch: int = 0
    epoch: int = 1  # the one under way
    halving: bool = False
    divergences: int = 0  # the epochs in a row whose loss was not finite
    finished: bool = False
    settled: bool = False  # finished by its gains or divergences, which more epochs would not change

    def gain(self, score: Score, rules: Halving) -> float:
        """How much better `score` is than the best: in points of accuracy, or in per cent of the loss."""
        if rules.criterion != "loss" and score.accuracy is not None and self.best.accuracy is not None:
            return score.accuracy - self.best.accuracy
        return 100 * (self.best.loss - score.loss) / max(abs(self.best.loss), 1e-30)

    def judge(self, score: Score, rules: Halving) -> bool:
        """Ends an epoch, and says whether to keep it."""
        keep = False
        if math.isfinite(score.loss) and not rules.halves:
            keep, self.best, self.best_epoch, self.divergences = True, score, self.epoch, 0
        elif math.isfinite(score.loss):
            gain = self.gain(score, rules)
            if keep := gain >= 0:
                self.best, self.best_epoch = score, self.epoch
            self.divergences = 0
            self.settled = self.halving and gain < rules.end_halving_inc
            self.halving |= self.epoch >= rules.min_halving and gain < rules.start_halving_inc
        else:
            self.divergences += 1
            self.settled = self.divergences >= MAX_DIVERGENCES
        if self.halving or self.divergences:
            self.lrate *= rules.halving_factor
        self.epoch += 1
        self.limit(rules.max_iter)
        return keep

    def limit(self, max_iter: int) -> None:
        """Finishes a run that has had `max_iter` epochs, and reopens one that only a lower limit had finished."""
        self.finished = self.settled or self.epoch > max_iter
