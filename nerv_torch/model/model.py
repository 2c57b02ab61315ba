"""A trained model: everything that turns raw features into a decoder's scores."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import torch

from ..data import Pipeline
from ..data.tokens import Tokens
from ..io import FormatError
from ..io.streams import PathLike
from ..layers import BiasParam, GraphLayer, LinearTransParam, MatrixParam, ParamRepo
from ..network.flat import flatten
from ..network.naming import parameter_ids
from ..recipe.builder import UnknownType
from ..recipe.schema import Delay, Positive, SampleRate, Table
from . import storage
from .graph import build, leaves

MODEL_FILE, CHECKPOINT_FILE = "model.safetensors", "checkpoint.safetensors"
_PARAM_CLASSES = {cls.type: cls for cls in (MatrixParam, LinearTransParam, BiasParam)}
_TEXT_SETTINGS = {"tags": list[str], "word_column": int, "sample_rate": SampleRate, "utterance_seconds": Positive}


@dataclass
class Model:
    """A trained model: everything that is needed to run it.

    Attributes:
        graph: the description of its layers and wiring, with or without the losses. See graph.py.
        params: its weights.
        transforms: what the features pass through before the network.
        class_counts: how often each class occurred in training. They give the priors.
        target_delay: how many frames its outputs lag behind its inputs.
        vocabulary, tags: a language model's or a tagger's words, and a tagger's tags, by id.
        word_column: that of the CoNLL files that a tagger was trained on, if it is not the usual one.
        tokens: a recogniser's classes, with the lexicon if they are phones.
        sample_rate: that of a recogniser's audio, in Hz.
        utterance_seconds: the 95th percentile of the lengths of the recordings that it was trained on.
    """

    graph: Table
    params: ParamRepo
    transforms: Pipeline = field(default_factory=Pipeline)
    class_counts: np.ndarray | None = None
    target_delay: int = 0
    vocabulary: list[str] | None = None
    tags: list[str] | None = None
    word_column: int | None = None
    tokens: Tokens | None = None
    sample_rate: int | None = None
    utterance_seconds: float | None = None

    @property
    def is_language_model(self) -> bool:
        """Whether it predicts the next word: it has a vocabulary, and no tags."""
        return bool(self.vocabulary) and not self.tags

    def build(self) -> GraphLayer:
        """New layers for a `Network`, wired as the model describes."""
        root = build(self.graph)
        ids = parameter_ids(flatten(root), self.params)
        for path, layer in leaves(root).items():
            layer.param_ids = ids[path]
        return root

    def text_settings(self) -> Table:
        """What a tagger or a recogniser has besides, as data that JSON can hold. Other models have none."""
        settings = {name: getattr(self, name) for name in _TEXT_SETTINGS if getattr(self, name) is not None}
        return settings | ({"tokens": self.tokens.state()} if self.tokens else {})

    def load_text_settings(self, settings: Table) -> None:
        """Sets what a tagger or a recogniser has besides from `settings`, which `text_settings` gave."""
        for name, kind in _TEXT_SETTINGS.items():
            setattr(self, name, msgspec.convert(settings[name], kind) if name in settings else None)
        self.tokens = Tokens.from_state(settings["tokens"]) if "tokens" in settings else None

    def save(self, path: PathLike) -> None:
        """Writes a safetensors file at `path`, whole or not at all."""
        if Path(path).is_file() and Path(path).name == CHECKPOINT_FILE:
            raise FileExistsError(f"{path} is a run's checkpoint; choose another name for the model")
        transforms, arrays = self.transforms.state()
        header = {
            "graph": self.graph,
            "params": {
                id: {"type": p.type, "info": p.info, "frozen": p.frozen} | ({} if p.rate == 1 else {"rate": p.rate})
                for id, p in self.params.items()
            },
            "transforms": transforms,
            "target_delay": self.target_delay,
            "vocabulary": self.vocabulary,
            **self.text_settings(),
        }
        tensors = storage.prefixed("params", {id: param.trans for id, param in self.params.items()})
        tensors |= storage.prefixed("transforms", {name: torch.tensor(array) for name, array in arrays.items()})
        if self.class_counts is not None:
            tensors["class_counts"] = torch.tensor(self.class_counts, dtype=torch.float64)
        storage.write(path, "model", header, tensors)

    @classmethod
    def load(cls, path: PathLike) -> Model:
        """Reads the model file at `path`, or the one in that folder of a training run."""
        if (folder := Path(path)).is_dir() and not (path := folder / MODEL_FILE).exists():
            raise FileNotFoundError(f"{folder} is not the folder of a trained model: it has no {MODEL_FILE}")
        header, tensors = storage.read(path, "model")
        try:
            params = ParamRepo(
                _PARAM_CLASSES[entry["type"]](
                    id, tensors[f"params/{id}"], info=entry["info"], frozen=entry["frozen"], rate=entry.get("rate", 1.0)
                )
                for id, entry in header["params"].items()
            )
            arrays = {name: tensor.numpy() for name, tensor in storage.under("transforms", tensors).items()}
            model = cls(
                header["graph"],
                params,
                Pipeline.from_state(header["transforms"], arrays),
                tensors["class_counts"].numpy() if "class_counts" in tensors else None,
                msgspec.convert(header["target_delay"], Delay),
                header["vocabulary"],
            )
            model.load_text_settings(header)
            model.build()
        except UnknownType as error:
            raise FormatError(f"{path}: {error}") from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise FormatError(f"{path}: not a valid model ({type(error).__name__}: {error})") from None
        return model

    def __str__(self) -> str:
        layers = self.build().layers.values()
        facts = {
            "transforms": ", ".join(step["type"] for step in self.transforms.state()[0]) or "none",
            "parameters": f"{sum(param.trans.numel() for param in self.params.values()):,}",
            "class counts": "none" if self.class_counts is None else f"{self.class_counts.sum():,.0f} frames",
            "target delay": self.target_delay,
        }
        facts |= {"tags": " ".join(self.tags)} if self.tags else {}
        if self.tokens:
            words = f", with a lexicon of {len(self.tokens.lexicon):,} words" if self.tokens.lexicon else ""
            facts |= {"tokens": f"{len(self.tokens):,} {self.tokens.kind}{words}", "audio": f"{self.sample_rate} Hz"}
        lines = [f"{name}: {value}" for name, value in facts.items()]
        return "\n".join([*lines, "layers:", *(f"  {layer}: {layer.dim_in} -> {layer.dim_out}" for layer in layers)])
