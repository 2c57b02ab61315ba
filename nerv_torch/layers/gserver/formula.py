"""Makes a layer of a torch function or module class. Its keyword-only arguments become the layer's options."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..layer import Dims, Tensors, as_ids
from ..ledger import Totals
from ..loss import LossLayer
from ..module import ModuleLayer
from ..module_layouts import Rows, Sequences


class FormulaLayer(ModuleLayer):
    """One of the table's layers.

    Args:
        id_port: the input that holds ids, if any.
        classes: how many values those can have. Any other is an error.
        sets: that input holds several ids a row, filled up with -1.
    """

    draws: str | None = None

    def __init__(
        self,
        id: str,
        formula: Callable[..., Any],
        dim_in: list[int],
        options: Mapping[str, Any],
        *,
        id_port: int | None = None,
        classes: int | None = None,
        sets: bool = False,
        **settings: Any,
    ) -> None:
        self._classes, self._sets = {id_port: classes} if id_port and classes else {}, sets
        if id_port and not sets and dim_in[id_port - 1] != 1:
            raise ValueError(f"{id!r} takes one id a row at its input {id_port}, not {dim_in[id_port - 1]}")
        if inspect.isclass(formula):
            settings["options"] = {"widths": dim_in, **options}
        else:
            formula = functools.partial(formula, **options)
        super().__init__(id, formula, dim_in, id_ports=[id_port] if id_port else [], **settings)

    def classes(self) -> dict[int, int]:
        return self._classes

    def _ids(self, column: Tensor) -> Tensor:
        if not self._sets:
            return super()._ids(column)
        unused = column == -1
        return super()._ids(column.masked_fill(unused, 0)[..., None]).masked_fill(unused, -1)


class IdLayer(FormulaLayer):
    """Its output holds ids, so it is int64 and may feed an embedding."""

    gives_ids = keeps_finite = True


class SamplingLayer(IdLayer):
    """It draws from torch's generator."""

    draws = "torch"


class CostLayer(FormulaLayer, LossLayer):
    """Its formula gives each row's loss. One more input than the formula takes is a weight for each row.

    Args:
        accuracy: whether to count the rows whose best class is the label.
    """

    native = True

    def __init__(
        self,
        id: str,
        formula: Callable[..., Any],
        dim_in: list[int],
        options: Mapping[str, Any],
        *,
        accuracy: bool = False,
        reads_logits: bool = False,
        **settings: Any,
    ) -> None:
        ports = _inputs(formula)
        if dim_in[ports:] not in ([], [1]):
            raise ValueError(f"{id!r} takes {ports} input(s) and perhaps a column of weights, not the widths {dim_in}")
        weighted = functools.partial(_weighted, functools.partial(formula, **options), ports)
        super().__init__(id, weighted, dim_in, {}, **settings)
        self.whole_chunk, self.reads_logits, self._accuracy = True, reads_logits, accuracy
        self.targets = self.float32_ports = tuple(range(max(ports, 2), len(dim_in) + 1))

    def metrics(self, totals: Totals) -> dict[str, float]:
        return {"accuracy": totals.accuracy} if self._accuracy else {}

    def predictions(self, input: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """For a pair of scores, their difference. With no labels, zeros."""
        if self.targets[:1] == (3,):
            return input[0] - input[1], input[2]
        return input[0], input[1] if input[1:] else torch.zeros_like(input[0][:, :1])

    def propagate(self, input: Tensors, output: Tensors) -> None:
        super().propagate(input, output)
        if not self._accuracy:
            return self.tally(output[0])
        best = input[0].argmax(1) if self.dim_in[0] > 1 else (input[0][:, 0] > 0).long()
        self.tally(output[0], best, as_ids(input[1]))

    def _lay_out(self, input: Tensors) -> tuple[Rows | Sequences, list[Tensor]]:
        """Rows with no label count as padding."""
        axis = self.context.axis
        layout = Rows(axis.scored) if self.reads == "rows" else Sequences(axis, pooled=False)
        if isinstance(layout, Sequences):
            layout.mask = layout.mask & layout.give(axis.scored[:, None])[..., 0].bool()
        return layout, [layout.give(x) for x in input]


class LambdaLayer(CostLayer):
    """LambdaRank. The trainer reports its NDCG at `k`."""

    def __init__(self, id: str, formula: Any, dim_in: list[int], options: Mapping[str, Any], **settings: Any) -> None:
        self.k = (formula.__kwdefaults__ | dict(options))["k"]
        super().__init__(id, formula, dim_in, options, **settings)


def _inputs(formula: Callable[..., Any]) -> int:
    """How many tensors a function must be given."""
    parameters = inspect.signature(formula).parameters.values()
    return sum(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters)


def _weighted(formula: Callable[..., Tensor], ports: int, *inputs: Tensor, mask: Tensor) -> Tensor:
    losses = formula(*inputs[:ports], **({"mask": mask} if mask.dim() == 2 else {}))[..., None]
    return losses * inputs[ports] if inputs[ports:] else losses


def maker(
    formula: Any,
    kind: type[FormulaLayer] = FormulaLayer,
    classes: Callable[[list[int]], int] | None = None,
    **settings: Any,
) -> Callable[..., FormulaLayer]:
    """A function from `(id, dim_in, **options)` to a layer, with the signature that a recipe is checked against.

    A class gets the widths of the inputs as its first argument, and `classes` maps them to the number of ids.
    """
    is_class = inspect.isclass(formula)
    forward = inspect.signature(formula.forward if is_class else formula).parameters.values()
    least = sum(each.kind is each.POSITIONAL_OR_KEYWORD and each.name not in ("self", "mask") for each in forward)
    takes_more = issubclass(kind, CostLayer) or any(each.kind is each.VAR_POSITIONAL for each in forward)

    def make(
        id: str,
        dim_in: Dims,
        *,
        params: Mapping[str, str] | None = None,
        frozen: bool | Sequence[str] | None = None,
        **options: Any,
    ) -> FormulaLayer:
        widths = list(dim_in) if isinstance(dim_in, Sequence) else [dim_in]
        if len(widths) < least or (len(widths) > least and not takes_more):
            raise ValueError(f"{id!r} takes {least} input(s), not the widths {widths}")
        own: Any = {"classes": classes and classes(widths), "params": params, "frozen": frozen}
        try:
            return kind(id, formula, widths, options, **own, **settings)
        except ValueError as error:
            raise (error if repr(id) in str(error) else ValueError(f"{id!r}: {error}")) from None

    shared = list(inspect.signature(make).parameters.values())[:-1]
    named = inspect.signature(formula).parameters.values()
    options = [each for each in named if each.kind is each.KEYWORD_ONLY and each.name != "mask"]
    hints = typing.get_type_hints(formula.__init__ if is_class else formula) | typing.get_type_hints(make)
    make.__signature__ = inspect.Signature([*shared, *options])  # type: ignore[attr-defined]
    make.__annotations__, make.__doc__ = hints | {"return": kind}, formula.__doc__
    return make
