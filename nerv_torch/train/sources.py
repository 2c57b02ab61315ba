"""Opening a recipe's corpora."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..data import ConllReader, MixedReader, Reader, TableReader, TextReader, build_vocabulary
from ..data.audio_reader import AudioReader
from ..data.tagged import read_sentences, tagger_vocabulary
from ..data.tokens import Tokens
from ..io.conll import Sentence, is_conllu
from ..io.corpus import Utterance, read_corpus
from ..io.streams import PathLike, resolve
from ..model.model import Model
from ..model.tuning import replace_classes
from ..recipe.builder import RecipeError, keyed
from ..recipe.schema import Corpus, Recipe, listed
from .recordings import choose_sample_rate, choose_tokens


class Sources:
    """A recipe's corpora, whose relative paths start at `base`. They give `model` the names that it lacks.

    The first text gives the vocabulary. A tagger's comes from its training files, and its tags from all of them, as
    a recogniser's tokens do. A trained model that lacks some of those gets a new output layer.
    """

    def __init__(self, recipe: Recipe, base: PathLike, model: Model, say: Callable[[str], object]) -> None:
        self._recipe, self._data, self._base, self._model, self._say = recipe, recipe.data, base, model, say
        self._recordings: dict[str, Sequence[Utterance]] = {}
        self._tagged: dict[tuple[str, int | None, int | None], list[Sentence]] = {}  # by file and columns
        self.tables: list[TableReader] = []

    def open(self, train: Reader | None, valid: Reader | None) -> tuple[Reader | None, Reader | None]:
        """The training and the validation data: the readers that are given, or else the recipe's corpora, if any."""
        data = self._data
        training, validation = listed(data.train if train is None else []), listed(data.valid if valid is None else [])
        for path in (corpus.audio for corpus in (*training, *validation) if corpus.audio):
            self._recordings[path] = read_corpus(path, base=self._base, commands=data.allow_scp_commands)
        origin = train.origin(0)[0] if train else None
        if isinstance(origin, AudioReader):
            self._use_tokens(origin.tokens, origin.sample_rate)
        elif utterances := [utterance for corpus in self._recordings.values() for utterance in corpus]:
            rate = data.sample_rate or self._model.sample_rate or choose_sample_rate(utterances)
            self._use_tokens(choose_tokens(data, self._base, utterances, self._model.tokens), rate)
        elif isinstance(origin, ConllReader):
            self._model.vocabulary = origin.vocabulary
            self._use_tags(origin.tags)
        elif any(corpus.conll for corpus in training):
            self._name_tagger(training, validation)
        return self._mixed(training) if training else train, self._mixed(validation) if validation else valid

    def _name_tagger(self, training: Sequence[Corpus], validation: Sequence[Corpus]) -> None:
        model, first = self._model, next(corpus for corpus in training if corpus.conll)
        sentences = [sentence for corpus in training for sentence in self._sentences(corpus)]
        model.vocabulary = model.vocabulary or tagger_vocabulary(sentences, self._data.vocabulary_size)
        sentences += [sentence for corpus in validation for sentence in self._sentences(corpus)]
        if not (tags := {tag for sentence in sentences for tag in sentence.tags}) <= set(model.tags or ()):
            self._use_tags(sorted(tags))
        model.word_column = None if first.word_column == int(is_conllu(first.conll or "")) else first.word_column

    def _use_tags(self, tags: list[str]) -> None:
        self._replace(self._model.tags, tags, "tags")
        self._model.tags = tags

    def _use_tokens(self, tokens: Tokens, sample_rate: int) -> None:
        model = self._model
        if not (model.tokens or self._recipe.model.layers):
            raise RecipeError("model.init: it was not trained on recordings; to take its weights, list model.layers")
        if model.sample_rate not in (None, sample_rate):
            raise RecipeError(f"data.sample_rate: model.init hears {model.sample_rate} Hz, not {sample_rate}")
        self._replace(_names(model.tokens) if model.tokens else None, _names(tokens), "tokens")
        model.tokens, model.sample_rate = tokens, sample_rate

    def _replace(self, old: Sequence[str] | None, new: Sequence[str], kind: str) -> None:
        if old and old != new:
            with keyed("model.init"):
                replace_classes(self._model, old, new)
            self._say(f"model.init has other {kind}: {len(set(old) & set(new))} of these {len(new)} keep their weights")

    def _mixed(self, corpora: Sequence[Corpus]) -> Reader:
        return MixedReader([self._open(corpus) for corpus in corpora], [corpus.weight for corpus in corpora])

    def _sentences(self, corpus: Corpus) -> list[Sentence]:
        if corpus.conll is None:
            return []
        if (file := (corpus.conll, corpus.word_column, corpus.tag_column)) not in self._tagged:
            self._tagged[file] = read_sentences(resolve(corpus.conll, self._base), *file[1:])
        return self._tagged[file]

    def _open(self, corpus: Corpus) -> Reader:
        model = self._model
        if corpus.audio is not None:
            assert model.tokens
            assert model.sample_rate
            return AudioReader(self._recordings[corpus.audio], model.tokens, model.sample_rate)
        if corpus.conll is not None:
            path = resolve(corpus.conll, self._base)
            return ConllReader(path, model.vocabulary, model.tags, sentences=self._sentences(corpus))
        if corpus.text is not None:
            path = resolve(corpus.text, self._base)
            model.vocabulary = model.vocabulary or build_vocabulary(path, self._data.vocabulary_size)
            return TextReader(path, model.vocabulary, streams=corpus.streams)
        self.tables.append(
            TableReader(
                corpus.tables,
                per_utterance=corpus.per_utterance,
                sparse=corpus.sparse,
                base=self._base,
                utt2spk=corpus.utt2spk,
                cmvn=corpus.cmvn,
                states=corpus.states,
                frame_period=corpus.frame_period,
                commands="all" if self._data.allow_scp_commands else "specifier",
            )
        )
        return self.tables[-1]


def _names(tokens: Tokens) -> list[str]:
    """The blank and the word separator are the same classes in every kind of tokens, and no others are."""
    shared = {tokens.blank: "blank", tokens.separator: "separator"}
    return [shared.get(id) or f"{tokens.kind} {symbol}" for id, symbol in enumerate(tokens.symbols)]
