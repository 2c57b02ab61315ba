"""Beam search and sampling over a step function, for a batch of sources at once. See docs/generation.md."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._library import kernel
from .replay import Repeater
from .trees import map_tensors, tensors_in

_extend_paths = kernel(
    "extend_paths",
    "Tensor log_probs, int eos, float length_penalty, "
    "Tensor(a!) scores, Tensor(b!) paths, Tensor(c!) lengths, Tensor(d!) ids, Tensor(e!) parents",
)

Step = Callable[..., tuple[Tensor, Any]]
Restrict = Callable[[Tensor, Tensor, Tensor], Tensor]
Result = tuple[list[int], float]


class _Beams(NamedTuple):
    """What a step hands to the next. A source has places for its live paths and then for its results."""

    scores: Tensor  # float64 [sources, places]; -inf where there is no path
    paths: Tensor  # [sources, places, max_length], with -1 after each path
    lengths: Tensor  # [sources], of the live paths. It stops growing when the source stops
    ids: Tensor  # [sources * beam], each live path's last token
    state: Any
    static: Sequence[Any]


class _Search(NamedTuple):
    step: Step
    restrict: Restrict | None
    beam: int
    eos: int
    length_penalty: float
    temperature: float | None  # if it samples

    def advance(self, beams: _Beams) -> _Beams:
        log_probs, state = self._call_step(beams)
        if self.restrict is not None:
            log_probs = torch.where(self._allowed(self.restrict, log_probs, beams), log_probs, -math.inf)
        if self.temperature is not None:
            log_probs = _keep_one_draw(log_probs, self.temperature)
        parents = torch.empty_like(beams.ids)
        _extend_paths(log_probs, self.eos, self.length_penalty, *beams[:4], parents)
        return beams._replace(state=_take_rows(state, parents))

    def _call_step(self, beams: _Beams) -> tuple[Tensor, Any]:
        rows, result = len(beams.ids), self.step(beams.ids.clone(), beams.state, *beams.static)
        if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise TypeError(f"beam_search: step must return (log-probabilities, state), got {type(result).__name__}")
        log_probs, state = result
        if log_probs.dim() != 2 or len(log_probs) != rows or not log_probs.is_floating_point():
            raise ValueError(
                f"beam_search: step got {rows} ids, so its log-probabilities must be floats [{rows}, tokens], "
                f"not {log_probs.dtype} {list(log_probs.shape)}"
            )
        if log_probs.device != beams.ids.device:
            raise ValueError(
                f"beam_search: the log-probabilities are on {log_probs.device}, but the search is on "
                f"{beams.ids.device}; put the state, or a tensor `bos`, on the model's device"
            )
        _check_rows("the state that step returns", state, rows)
        return log_probs, state

    def _allowed(self, restrict: Restrict, log_probs: Tensor, beams: _Beams) -> Tensor:
        paths, lengths = beams.paths[:, : self.beam].flatten(0, 1), beams.lengths.repeat_interleave(self.beam)
        allowed = restrict(log_probs, paths, lengths)
        if not isinstance(allowed, Tensor) or allowed.dtype != torch.bool:
            got = allowed.dtype if isinstance(allowed, Tensor) else type(allowed).__name__
            raise TypeError(f"beam_search: restrict must return a bool tensor {list(log_probs.shape)}, got {got}")
        return allowed.expand_as(log_probs)


@torch.no_grad()
def beam_search(
    step: Step,
    state: Any,
    *,
    bos: int | Sequence[int] | Tensor,
    eos: int | None,
    beam: int,
    max_length: int,
    results: int = 1,
    static: Sequence[Any] = (),
    length_penalty: float = 0.0,
    restrict: Restrict | None = None,
    sample: bool = False,
    temperature: float = 1.0,
    cuda_graph: bool = True,
) -> list[list[Result]]:
    """Finds the most probable token sequences for each of B sources.

    Args:
        step: `step(ids [N], state, *static)` gives log-probabilities [N, V] and the next state. N is `B * beam`, and
            a source's rows are consecutive.
        state: the first one: tensors [B, ...], alone or in tuples, lists, dicts and dataclasses.
        bos: the id that the first step gets, or one for each source.
        eos: the id that ends a path, or None.
        beam: how many live paths a source keeps.
        max_length: a path with this many ids is finished too.
        results: how many finished paths to return for a source.
        static: more arguments for `step`, like the state but never changed, such as an encoder's output.
        length_penalty: a finished path's log-probability is divided by its length to this power.
        restrict: `restrict(log_probs [N, V], paths [N, max_length], lengths [N])` gives bool [N, V], which is False
            for a token that may not come next. `paths` has -1 after each path.
        sample: draws `beam` independent paths for each source, in place of the search.
        temperature: divides the log-probabilities for those draws. At 0 each takes the most probable token.
        cuda_graph: False never replays the step as a CUDA graph.

    Returns:
        For each source, up to `results` pairs (ids, score), best first. The ids include `eos` but not `bos`.
    """
    _check_options(beam, max_length, results, eos, length_penalty, sample, temperature)
    static = (static,) if isinstance(static, Tensor) else tuple(static)
    tensors = [tensor for tensor in tensors_in((state, static)) if tensor.dim()]
    device = next((tensor.device for tensor in (*tensors, bos) if isinstance(tensor, Tensor)), None)
    first_ids = torch.full((), bos, device=device) if isinstance(bos, int) else torch.as_tensor(bos, device=device)
    if first_ids.dim() > 1 or first_ids.is_floating_point():
        raise ValueError(f"beam_search: bos must be an id or a vector of ids, got {bos}")
    sources = next((len(tensor) for tensor in (*tensors, first_ids) if tensor.dim()), 1)
    _check_rows("the state, the static inputs and bos", (state, static, first_ids), sources)
    if sources == 0:
        return []

    # A sample is a search of one path, with one token allowed at each step.
    searches, live, kept = (sources * beam, 1, 1) if sample else (sources, beam, results)
    search = _Search(
        step, restrict, live, -1 if eos is None else int(eos), length_penalty, temperature if sample else None
    )
    scores = first_ids.new_full((searches, live + kept), -math.inf, dtype=torch.float64)
    scores[:, 0] = 0
    paths = scores.new_full((*scores.shape, max_length), -1, dtype=torch.int64)
    inputs = first_ids.long().expand(sources), state, static
    rows = torch.arange(sources * beam, device=scores.device) // beam
    start = _Beams(scores, paths, paths.new_zeros(searches), *_take_rows(inputs, rows))

    with Repeater(search.advance, start, search, cuda_graph) as repeater:
        steps, progress = 0, _Progress(start.lengths)
        while steps < max_length and progress.may_go_on(repeater.value.lengths, steps):
            repeater.step()
            steps += 1
        found = _read_results(repeater.value, live, steps, sources)
    if sample:
        found = [sorted(draws, key=operator.itemgetter(1), reverse=True)[:results] for draws in found]
    return found


class _Progress:
    """Tells when all sources have stopped. From a GPU it learns that one step late, so the GPU always has work."""

    def __init__(self, lengths: Tensor) -> None:
        self._copy = torch.empty(len(lengths), dtype=lengths.dtype, device="cpu", pin_memory=lengths.is_cuda)
        self._copied: torch.cuda.Event | None = None

    def may_go_on(self, lengths: Tensor, steps: int) -> bool:
        if not lengths.is_cuda:
            return int(lengths.max()) >= steps
        if self._copied is not None:
            self._copied.synchronize()
            if self._copy.numpy().max() < steps - 1:
                return False
        if steps:
            self._copy.copy_(lengths, non_blocking=True)
            self._copied = torch.cuda.current_stream(lengths.device).record_event()
        return True


def _keep_one_draw(log_probs: Tensor, temperature: float) -> Tensor:
    """-inf for all but one token of each row, which the Gumbel-max trick draws."""
    noise = torch.empty_like(log_probs, dtype=torch.promote_types(log_probs.dtype, torch.float32)).exponential_()
    drawn = torch.add(log_probs, noise.clamp_(min=1e-30).log_(), alpha=-temperature).argmax(1, keepdim=True)
    return torch.full_like(log_probs, -math.inf).scatter_(1, drawn, log_probs.gather(1, drawn))


def _take_rows(tree: Any, rows: Tensor) -> Any:
    """Copies. A tensor with no dimensions, such as a step counter, belongs to all rows."""
    return map_tensors(
        lambda tensor: tensor.index_select(0, rows.to(tensor.device)) if tensor.dim() else tensor.clone(), tree
    )


def _read_results(beams: _Beams, live: int, steps: int, sources: int) -> list[list[Result]]:
    paths = beams.paths[:, live:, :steps].reshape(sources, -1, steps).cpu().numpy()
    lengths, scores = (paths >= 0).sum(2).tolist(), beams.scores[:, live:].reshape(sources, -1).tolist()
    return [
        [(ids[:length], score) for ids, length, score in zip(*source, strict=True) if length]
        for source in zip(paths.tolist(), lengths, scores, strict=True)
    ]


def _check_rows(what: str, tree: Any, rows: int) -> None:
    shapes = [list(tensor.shape) for tensor in tensors_in(tree) if tensor.dim()]
    if any(shape[0] != rows for shape in shapes):
        raise ValueError(f"beam_search: the first dimension of {what} must be {rows} throughout, got shapes {shapes}")


def _check_options(
    beam: int, max_length: int, results: int, eos: int | None, length_penalty: float, sample: bool, temperature: float
) -> None:
    for name, count in ("beam", beam), ("max_length", max_length), ("results", results):
        if operator.index(count) < 1:
            raise ValueError(f"beam_search: {name} must be at least 1, got {count}")
    if eos is not None and operator.index(eos) < 0:
        raise ValueError(f"beam_search: eos must be an id or None, got {eos}")
    if not (math.isfinite(length_penalty) and 0 <= temperature < math.inf):
        raise ValueError(
            f"beam_search: length_penalty must be finite and temperature >= 0, got {length_penalty} and {temperature}"
        )
    if temperature != 1 and not sample:
        raise ValueError("beam_search: temperature needs sample=True")
    if sample and results > beam:
        raise ValueError(f"beam_search: beam={beam} draws cannot give results={results}")
