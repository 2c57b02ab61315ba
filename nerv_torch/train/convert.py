"""Loading, saving and converting models. See `nerv_torch.model.convert`."""

from ..model.convert import convert, load_model, save_model

__all__ = ["convert", "load_model", "save_model"]
