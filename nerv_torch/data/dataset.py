"""PyTorch Datasets and plain iterables as readers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .reader import DataError, Reader, Slots
from .spool import Spool


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


class DatasetReader(Reader):
    """Utterances that are each a mapping from slot to array or tensor, or a tuple in the order of `slots`.

    A dataset with a length and an index is read anew every epoch. It may augment, as long as each utterance keeps
    its length, and must make no CUDA calls. Any other iterable is read once, now, into a temporary file.
    Keys come from `keys`, a mapping of utterances, or an iterable of tuples that start with a string; other strings
    in an utterance are not slots. `speakers` has one name for each utterance. The slots in `per_utterance` hold one
    vector or one class id, and those in `token_slots` a transcript's ids.
    """

    def __init__(
        self,
        dataset: Any,
        slots: Sequence[str] = ("feats", "labels"),
        *,
        keys: Sequence[str] | None = None,
        speakers: Sequence[str] | None = None,
        per_utterance: Sequence[str] = (),
        token_slots: Sequence[str] = (),
    ) -> None:
        self._slots, self.per_utterance, self.token_slots = slots, tuple(per_utterance), tuple(token_slots)
        self._spool = None
        if isinstance(dataset, Mapping):
            keys, dataset = keys or [str(key) for key in dataset], list(dataset.values())
        elif isinstance(dataset, IterableDataset) or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
            self._spool = spool = Spool()
            items = (self._parse(item, index) for index, item in enumerate(dataset))
            dataset = [(key, tuple(item), spool.put(item.values())) for key, item in items]
            keys = keys or [key for key, _, _ in dataset]
        self._dataset = dataset
        self.keys = [str(index) for index in range(len(dataset))] if keys is None else list(keys)
        for name, names in ("keys", self.keys), ("speakers", speakers):
            if names is not None and len(names) != len(dataset):
                raise ValueError(f"there are {len(names)} {name} for {len(dataset)} utterances")
        self.speakers = None if speakers is None else dict(zip(self.keys, speakers, strict=True))

    def _parse(self, item: Any, index: int) -> tuple[str, Slots]:
        key = str(index)
        if isinstance(item, tuple | list) and len(item) > 1 and isinstance(item[0], str):
            key, item = item[0], item[1] if len(item) == 2 else item[1:]
        if not isinstance(item, Mapping):
            values = item if isinstance(item, tuple | list) else [item]
            if len(values) > len(self._slots):
                raise DataError(f"utterance {key} has {len(values)} parts, but the slots are {list(self._slots)}")
            item = dict(zip(self._slots, values, strict=False))
        slots = {slot: _array(value) for slot, value in item.items() if not isinstance(value, str)}
        for slot, array in slots.items():
            if array.dtype.kind not in "fiub":
                raise DataError(f"utterance {key}: {slot!r} is not an array of numbers")
        return key, slots

    def load(self, index: int) -> Slots:
        if self._spool is None:
            return self._parse(self._dataset[index], index)[1]
        _, names, ticket = self._dataset[index]
        return dict(zip(names, self._spool.get(ticket), strict=True))
