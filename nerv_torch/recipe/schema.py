"""The TOML recipe: what to read, which network to train, and how."""

from __future__ import annotations

import re
import tomllib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli_w
from msgspec import Meta, field

from ..io.streams import PathLike
from .builder import RecipeError, keyed, suggest

Table = dict[str, Any]
Count = Annotated[int, Meta(ge=1, le=2**31)]
Natural = Annotated[int, Meta(ge=0, le=2**31)]
Delay = Annotated[int, Meta(ge=0, le=10_000)]
SampleRate = Annotated[int, Meta(ge=4000, le=96_000, multiple_of=100)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
_GROUP_KEYS = ("repeat", "type", "id", "connections")


class Section(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Corpus(Section, kw_only=True):
    """Tables joined by key, recordings with their transcripts, a plain text, or a tagged text in CoNLL's columns."""

    feats: str | None = None
    labels: str | None = None
    slots: dict[str, str] = {}
    per_utterance: dict[str, str] = {}
    sparse: dict[str, Count] = {}
    utt2spk: str | None = None
    cmvn: str | None = None
    states: str | None = None
    frame_period: Count = 100_000
    text: str | None = None
    streams: Count | None = None
    audio: str | None = None
    conll: str | None = None
    word_column: int | None = None
    tag_column: int | None = None
    weight: Positive = 1.0

    def __post_init__(self) -> None:
        if sum(map(bool, (self.tables, self.text, self.conll, self.audio))) != 1:
            raise ValueError("give either feats and labels, or text, or conll, or audio")

    @property
    def tables(self) -> dict[str, str]:
        named = {"feats": self.feats, "labels": self.labels}
        return {slot: specifier for slot, specifier in named.items() if specifier} | self.slots


def listed(corpora: Corpus | list[Corpus]) -> list[Corpus]:
    return corpora if isinstance(corpora, list) else [corpora]


class Data(Section, kw_only=True):
    train: Corpus | list[Corpus] = []
    valid: Corpus | list[Corpus] = []
    valid_fraction: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    transforms: list[Table] | None = None
    vocabulary_size: Count | None = None
    tokens: Literal["characters", "phones", "subwords"] | None = None
    lexicon: str | None = None
    sample_rate: SampleRate | None = None
    speeds: Annotated[list[Annotated[float, Meta(ge=0.5, le=2)]], Meta(min_length=1)] | None = None
    skip_bad: bool = False
    allow_scp_commands: bool = False


class Architecture(Section, kw_only=True):
    layers: list[Table] = []
    connections: list[list[str | int]] | None = None
    dim_in: Count | list[Count] | None = None
    axes: list[Literal["time", "sequence", "tokens"]] | None = None
    inputs: list[str] | None = None
    target_delay: Delay | None = None
    init: str | None = None
    feature_transform: str | None = None

    def __post_init__(self) -> None:
        if not self.layers and self.init is None:
            raise ValueError("give layers, or a model to start from as init")
        if self.feature_transform is not None and self.init is None:
            raise ValueError("feature_transform goes with init; for a new model, use data.transforms")


class Training(Section, kw_only=True):
    """Keys that came after version 0.1.0 default to None or to an empty table, so that its checkpoints still match."""

    optimizer: str | Table | None = None
    lrate: NonNegative | None = None
    momentum: Fraction | None = None
    wcost: NonNegative | None = None
    clip: Positive | None = None
    clip_norm: Positive | None = None
    accumulate: Count | None = None
    average: Annotated[float, Meta(ge=0, le=1)] | None = None
    l1: NonNegative | None = None
    rates: dict[str, NonNegative] = {}
    batch_size: Count | None = None
    batch_frames: Count | None = None
    chunk_size: Count | Literal["whole"] = 1
    buffer_size: Count = 81_920
    evaluators: list[str | Table] = []
    checkpoint_seconds: NonNegative = 600.0

    def __post_init__(self) -> None:
        if self.batch_size and self.batch_frames:
            raise ValueError("give batch_size or batch_frames, not both")
        if not self.batch_frames:
            self.batch_size = self.batch_size or 256
        if self.optimizer is None:
            for key, default in ("lrate", 0.8), ("momentum", 0.9), ("wcost", 1e-6):
                setattr(self, key, default if getattr(self, key) is None else getattr(self, key))
        elif given := [key for key in ("momentum", "wcost", "clip") if getattr(self, key) is not None]:
            raise ValueError(
                f"{given[0]} belongs to NERV's rule. An optimizer has its own keys, as in "
                'optimizer = { type = "AdamW", weight_decay = 0.01 }, and clips with clip_norm'
            )


class Halving(Section, kw_only=True):
    max_iter: Count = 20
    min_halving: Natural = 5
    start_halving_inc: float = 0.5
    end_halving_inc: float = 0.1
    halving_factor: Annotated[float, Meta(gt=0, le=1)] = 0.6
    criterion: Literal["accuracy", "loss"] | None = None
    rate: str | Table | None = None
    rate_unit: Literal["updates", "frames"] | None = None
    halving: bool | None = None

    @property
    def halves(self) -> bool:
        """Whether NERV's schedule applies. By default it does, unless `rate` lowers the rate by itself."""
        kind = self.rate.get("type") if isinstance(self.rate, dict) else self.rate
        return kind in (None, "constant") if self.halving is None else self.halving


class Distributed(Section, kw_only=True):
    method: Literal["average", "bmuf"] = "average"
    backend: Literal["nccl", "gloo"] | None = None
    timeout_seconds: Annotated[float, Meta(gt=0, le=1e7)] = 1800.0
    block_steps: Count = 50
    block_momentum: Fraction | None = None
    block_lrate: Positive = 1.0


class Recipe(Section, kw_only=True):
    """A training run's settings, as its TOML file has them. docs/recipes.md explains every key.

    The tables are `model`, `data`, `train`, `schedule` and `distributed`. The top-level keys are `seed`, `precision`
    and `device`.
    """

    model: Architecture
    data: Data = field(default_factory=Data)
    train: Training = field(default_factory=Training)
    schedule: Halving = field(default_factory=Halving)
    distributed: Distributed = field(default_factory=Distributed)
    seed: Natural = 0
    precision: Literal["fp32", "tf32", "bf16", "fp64"] = "fp32"
    device: str = "auto"

    @classmethod
    def load(cls, path: PathLike, overrides: Iterable[str] = ()) -> Recipe:
        """Reads the TOML file at `path`. Each of `overrides` is `dotted.key=value`; list entries count from 0."""
        with keyed(str(path)):
            table = _parse(Path(path).read_text(encoding="utf-8-sig"))
        overridden(table, overrides)
        with keyed(str(path)):
            return cls.from_dict(table)

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Recipe:
        """The recipe that `table`, a parsed TOML file, describes. A wrong key or value is a `RecipeError`."""
        try:
            return msgspec.convert(table, cls)
        except msgspec.ValidationError as error:
            message, _, key = str(error).partition(" - at `$")
            key, message = key.strip(".`"), message.replace(" | null", "")  # TOML has no null
            if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message):
                key, message = f"{key}.{unknown[1]}".lstrip("."), f"unknown key{suggest(unknown[1], _keys(cls))}"
            raise RecipeError(f"{key}: {message}" if key else message) from None

    def check_effects(self, speaker_cmvn: bool, warn: Callable[[str], object]) -> None:
        """Gives `warn` a message for each key that would do nothing.

        One that was meant to change the features or wiring is an error. `speaker_cmvn` says whether a transform reads
        speakers' statistics.
        """
        data, model = self.data, self.model
        idle = {
            "model.dim_in": model.dim_in and "training takes the widths from the data",
            "model.axes": model.axes and "training takes the axes from the data",
            "schedule.rate_unit": self.schedule.rate_unit and not self.schedule.rate and "there is no schedule.rate",
            "data.valid_fraction": data.valid
            and data.valid_fraction != Data().valid_fraction
            and "there is data.valid",
        }
        has_text = False
        for name, corpora in ("data.train", data.train), ("data.valid", data.valid):
            for index, corpus in enumerate(listed(corpora)):
                key, text = f"{name}[{index}]" if isinstance(corpora, list) else name, corpus.text is not None
                if corpus.cmvn is not None and not speaker_cmvn:
                    raise RecipeError(
                        f"{key}.cmvn: no transform uses these statistics; "
                        'begin data.transforms with { type = "cmvn" }, or leave this key out'
                    )
                mlf = any(table.startswith("mlf") for table in corpus.tables.values())
                idle[f"{key}.states"] = corpus.states and not mlf and "it is for an MLF"
                idle[f"{key}.streams"] = corpus.streams and not text and "it is for a text"
                idle[f"{key}.utt2spk"] = corpus.utt2spk and not corpus.tables and "it is for tables"
                for column in "word_column", "tag_column":
                    idle[f"{key}.{column}"] = getattr(corpus, column) and not corpus.conll and "it is for a CoNLL file"
                has_text |= text or corpus.conll is not None
        has_audio = not data.train or any(corpus.audio for corpus in listed(data.train))  # a reader may be given
        has_size = has_text or (has_audio and (data.tokens == "subwords" or (model.init and not data.tokens)))
        idle["data.vocabulary_size"] = data.vocabulary_size and not has_size and "it is for a text, or for subwords"
        for key in "tokens", "lexicon", "sample_rate", "speeds":
            idle[f"data.{key}"] = getattr(data, key) and not has_audio and "it is for recordings"
        if data.lexicon and data.tokens not in (None, "phones"):
            idle["data.lexicon"] = f"the tokens are {data.tokens}; give it to `transcribe` instead"
        if model.connections and not model.layers:
            raise RecipeError("model.connections: without model.layers, the wiring is that of model.init")
        for key, reason in idle.items():
            if reason:
                warn(f"{key} has no effect: {reason}")

    def to_toml(self) -> str:
        """Text that `load` reads back as this recipe. It leaves out the keys that have their defaults."""
        return tomli_w.dumps(_stated(self))

    def settings(self) -> dict[str, Any]:
        """The values that decide a run's result, by dotted key."""
        free = ("device", "train.checkpoint_seconds", "distributed.backend", "distributed.timeout_seconds")
        return {key: value for key, value in _leaves(msgspec.to_builtins(self), "") if key not in free}


def _stated(value: Any) -> Any:
    if isinstance(value, Section):
        defaults = {entry.name: entry.default for entry in msgspec.structs.fields(value)}
        stated = {key: _stated(item) for key, item in msgspec.structs.asdict(value).items() if item != defaults[key]}
        return {key: item for key, item in stated.items() if item not in ([], {})}
    return list(map(_stated, value)) if isinstance(value, list) else value


def _parse(text: str) -> Table:
    """An error quotes its line, with escapes for what cannot be seen, such as a no-break space."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not (place := re.search(r"at line (\d+)", str(error))):
            raise
        line = text.split("\n")[int(place[1]) - 1]
        raise ValueError(f"{error} in {line[:200]!r}") from None


def overridden(table: Table, overrides: Iterable[str]) -> Table:
    """Applies each `dotted.key=value` to `table`, and returns it."""
    for override in overrides:
        with keyed(f"--set {override}"):
            _override(table, override)
    return table


def _override(table: Table, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ValueError("expected key=value")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text.strip()  # the shell has taken a string's quotes
    if key.strip() in ("model.init", "model.feature_transform") and isinstance(value, str):
        value = str(Path(value).absolute())  # a model is no part of the data, and is named as `--out` is
    node: Any = table
    parts = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    for depth, part in enumerate(parts, 1):
        place: str | int = part
        if depth == len(parts) and _is_group(node, parts) and part not in (*node, *_GROUP_KEYS):
            return _set_in_group(node, part, value, ".".join(parts[:-1]))
        if isinstance(node, dict):
            node.setdefault(part, {})
        elif isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            place = int(part)
        else:
            raise ValueError(f"{'.'.join(parts[: depth - 1])} has no entry {part}")
        if depth == len(parts):
            node[place] = value
        node = node[place]


def _is_group(node: Any, parts: list[str]) -> bool:
    return parts[-3:-2] == ["layers"] and isinstance(node, dict) and isinstance(node.get("layers"), list)


def _set_in_group(group: Table, name: str, value: Any, key: str) -> None:
    """A group of layers has no such key itself, so this changes the layers in it that state one."""

    def members(node: Table) -> Iterator[Table]:
        for layer in node["layers"] if isinstance(node.get("layers"), list) else ():
            if isinstance(layer, dict):
                yield from [layer] if name in layer else members(layer)

    layers = list(members(group))
    if not layers or any(layer[name] != layers[0][name] for layer in layers):
        fault = "they differ in" if layers else "none of them states"
        raise ValueError(f"{key} is a group of layers, and {fault} {name}; name one, as in {key}.layers.0.{name}")
    for layer in layers:
        layer[name] = value


def _keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for entry in msgspec.structs.fields(section):
        yield prefix + entry.name
        for kind in (entry.type, *typing.get_args(entry.type)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _keys(kind, f"{prefix}{entry.name}.")


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple) and value:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{key}[{index}]")
    else:
        yield key, value
