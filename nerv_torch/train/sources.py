"""Opening a recipe's corpora."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..data import ConllReader, MixedReader, Reader, TableReader, TextReader, build_vocabulary
from ..data.audio_reader import AudioReader
from ..data.tagged import tagger_vocabulary
from ..data.tokens import Tokens
from ..io.conll import Sentence, is_conllu, read_conll
from ..io.corpus import read_corpus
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
        data, keeps_graph = recipe.data, not recipe.model.layers
        self._data, self._base, self._model, self._say = data, base, model, say
        self.tables: list[TableReader] = []
        if tagged := [corpus for corpus in listed(data.train) if corpus.conll is not None]:
            sentences = [sentence for corpus in tagged for sentence in self._sentences(corpus)]
            model.vocabulary = model.vocabulary or tagger_vocabulary(sentences, data.vocabulary_size)
            sentences += [sentence for corpus in listed(data.valid) for sentence in self._sentences(corpus)]
            tags = {tag for sentence in sentences for tag in sentence.tags}
            if not tags <= set(model.tags or ()):
                self._rename(model.tags, sorted(tags), "tags")
                model.tags = sorted(tags)
            column = tagged[0].word_column
            model.word_column = None if column == int(is_conllu(tagged[0].conll or "")) else column
        self._recordings = {
            corpus.audio: read_corpus(corpus.audio, base=base, commands=data.allow_scp_commands)
            for corpus in (*listed(data.train), *listed(data.valid))
            if corpus.audio
        }
        if utterances := [utterance for corpus in self._recordings.values() for utterance in corpus]:
            if keeps_graph and not model.tokens:
                raise RecipeError(
                    "model.init: it was not trained on recordings; to take its weights, list model.layers"
                )
            if model.sample_rate and data.sample_rate not in (None, model.sample_rate):
                raise RecipeError(f"data.sample_rate: model.init hears {model.sample_rate} Hz; leave this key out")
            model.sample_rate = model.sample_rate or data.sample_rate or choose_sample_rate(utterances)
            tokens = choose_tokens(data, base, utterances, model.tokens)
            self._rename(_names(model.tokens) if model.tokens else None, _names(tokens), "tokens")
            model.tokens = tokens

    def _rename(self, old: Sequence[str] | None, new: Sequence[str], kind: str) -> None:
        if old and old != new:
            with keyed("model.init"):
                replace_classes(self._model, old, new)
            self._say(f"model.init has other {kind}: {len(set(old) & set(new))} of these {len(new)} keep their weights")

    def open(self, corpora: Corpus | list[Corpus]) -> Reader | None:
        """All of them as one reader, or None if there are none."""
        if not (corpora := listed(corpora)):
            return None
        return MixedReader([self._open(corpus) for corpus in corpora], [corpus.weight for corpus in corpora])

    def _sentences(self, corpus: Corpus) -> list[Sentence]:
        if corpus.conll is None:
            return []
        sentences = read_conll(resolve(corpus.conll, self._base), corpus.word_column, corpus.tag_column)
        return [sentence._replace(lines=[]) for sentence in sentences]

    def _open(self, corpus: Corpus) -> Reader:
        model = self._model
        if corpus.audio is not None:
            assert model.tokens
            assert model.sample_rate
            return AudioReader(self._recordings[corpus.audio], model.tokens, model.sample_rate)
        if corpus.conll is not None:
            columns = {"word_column": corpus.word_column, "tag_column": corpus.tag_column}
            return ConllReader(resolve(corpus.conll, self._base), model.vocabulary, model.tags, **columns)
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
