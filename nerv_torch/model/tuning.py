"""Giving a trained model other classes."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from ..layers import AffineLayer, ParamRepo
from .heads import main_head
from .model import Model


def replace_classes(model: Model, old: Sequence[str], new: Sequence[str]) -> None:
    """Resizes the output layer and the loss from the classes named `old` to those named `new`, in place.

    A class that both lists have keeps its weights. Any other starts with none, and with the median bias.
    """
    head = main_head(model.build())
    node, described = head.value.producer, {layer["id"]: dict(layer) for layer in model.graph["layers"]}
    if not (node and isinstance(node.layer, AffineLayer) and head.loss and {node.name, head.loss.id} <= {*described}):
        raise ValueError("only a model that ends in an affine layer and a loss can be given other classes")
    described[node.name]["dim_out"] = described[head.loss.id]["dim"] = len(new)
    model.graph = {**model.graph, "layers": list(described.values())}

    columns = {name: column for column, name in enumerate(old)}
    kept = [column for column, name in enumerate(new) if name in columns]
    params = {id: param for id, param in model.params.items() if id not in head.loss.slot_ids().values()}
    for slot, id in node.layer.slot_ids().items():
        params[id] = param = copy.copy(params[id])
        values = param.trans.new_full((len(param.trans), len(new)), float(param.trans.median()) * (slot == "bp"))
        values[:, kept] = param.trans[:, [columns[new[column]] for column in kept]]
        param.trans = values
    model.params = ParamRepo(params.values())
