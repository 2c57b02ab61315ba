"""A lexicon's spellings as a prefix tree, in the rows that csrc/decode/ctc_search.cpp reads."""

from __future__ import annotations

import numpy as np

from ..io.source import Array


def prefix_tree(tokens: Array, lengths: Array, scores: Array) -> tuple[Array, Array]:
    """Numbers the nodes level by level, so that each one's children lie side by side.

    Args:
        tokens: those of all the spellings, one after another.
        lengths: each spelling's number of tokens, at least 1.
        scores: each spelling's score. A node's look-ahead is the best of those that go on beyond it.

    Returns:
        The int32 rows of the nodes and of one more that ends the last; and the spellings, ordered by their last nodes.
    """
    offsets, classes = np.cumsum(lengths) - lengths, int(tokens.max()) + 1
    node = np.zeros(len(lengths), np.int64)  # how far each spelling has come
    look_ahead = np.full(len(tokens) + 1, -np.inf, np.float32)
    levels, count = [], 1
    going_on = np.arange(len(lengths))
    for depth in range(lengths.max()):
        going_on = going_on[lengths[going_on] > depth]
        np.maximum.at(look_ahead, node[going_on], scores[going_on])
        level, child = np.unique(node[going_on] * classes + tokens[offsets[going_on] + depth], return_inverse=True)
        node[going_on] = count + child
        levels.append(level)
        count += len(level)
    look_ahead[0] = 0  # a path between words owes nothing

    parents, last_tokens = np.divmod(np.concatenate(levels), classes)
    order, every = np.argsort(node, kind="stable"), np.arange(count + 1)
    rows = np.zeros((count + 1, 4), np.int32)
    rows[1:count, 0] = last_tokens
    rows[:count, 1] = look_ahead[:count].view(np.int32)
    rows[:, 2] = 1 + np.searchsorted(parents, every)
    rows[:, 3] = np.searchsorted(node[order], every)
    return rows, order
