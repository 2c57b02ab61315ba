"""Splicing and rearranging of speech frames."""

from __future__ import annotations

from torch import Tensor

from ._library import kernel
from ._op import Needs, Op, like

_ARGUMENTS = "int context, Tensor? offsets=None"
_expand = Op(
    "expand_frm",
    f"Tensor x, {_ARGUMENTS}",
    lambda x, context, offsets: x.new_empty(x.shape[0], x.shape[1] * (2 * context + 1)),
)
_expand_grad = Op(
    "expand_frm_grad",
    f"Tensor err, {_ARGUMENTS}",
    lambda err, context, offsets: err.new_empty(err.shape[0], err.shape[1] // (2 * context + 1)),
)
_rearrange = Op("rearrange_frm", "Tensor x, int step", like)
kernel(
    "splice_batch",
    "Tensor frames, Tensor index, int context, bool rearrange, Tensor? shift, Tensor? scale, Tensor(a!) out",
)


def expand_frm(x: Tensor, context: int, offsets: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Splices frames: row `i` of `[R, (2 context + 1) C]` is rows `i - context` to `i + context` side by side.

    Args:
        x: frames `[R, C]`. The first and the last are repeated beyond the edges.
        offsets: int64 `[B + 1]`, from 0 to R. With them, each utterance has its own edges.
        out: receives the result, with no autograd.
    """
    return _expand(x, context, offsets, out=out)


def rearrange_frm(x: Tensor, step: int, *, out: Tensor | None = None) -> Tensor:
    """Reorders each row so that the `step` values of one feature are neighbours. The result is `[R, C]`.

    Args:
        x: `[R, C]`, in which each row holds `step` spliced frames.
        out: receives the result, with no autograd.
    """
    return _rearrange(x, step, out=out)


@_expand.gradient(lambda x, context, offsets, out: (context, offsets))
def _(needs: Needs, err: Tensor, context: int, offsets: Tensor | None) -> tuple[Tensor]:
    return (_expand_grad(err, context, offsets),)


@_expand_grad.gradient(lambda err, context, offsets, out: (context, offsets))
def _(needs: Needs, err: Tensor, context: int, offsets: Tensor | None) -> tuple[Tensor]:
    return (_expand(err, context, offsets),)


@_rearrange.gradient(lambda x, step, out: (step,))
def _(needs: Needs, err: Tensor, step: int) -> tuple[Tensor]:
    return (_rearrange(err, err.shape[1] // step or 1),)
