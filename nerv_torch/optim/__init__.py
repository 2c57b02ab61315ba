"""Update rules and rate schedules."""

from .rules import SGD, Optimizer, Rule
from .schedules import SCHEDULE_TYPES, RateSchedule

__all__ = ["SCHEDULE_TYPES", "SGD", "Optimizer", "RateSchedule", "Rule"]
