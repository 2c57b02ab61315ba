"""Opening a recipe's corpora."""

from __future__ import annotations

from ..data import ConllReader, MixedReader, Reader, TableReader, TextReader, build_vocabulary
from ..data.tagged import tagger_vocabulary
from ..io.conll import Sentence, is_conllu, read_conll
from ..io.streams import PathLike, resolve
from ..model.model import Model
from ..recipe.schema import Corpus, Data, listed


class Sources:
    """The corpora of `data`, whose relative paths start at `base`. They give `model` the names that it lacks.

    The first text gives the vocabulary. A tagger's comes from its training files, and its tags from all of them.
    """

    def __init__(self, data: Data, base: PathLike, model: Model) -> None:
        self._data, self._base, self._model = data, base, model
        self.tables: list[TableReader] = []
        if tagged := [corpus for corpus in listed(data.train) if corpus.conll is not None]:
            sentences = [sentence for corpus in tagged for sentence in self._sentences(corpus)]
            model.vocabulary = model.vocabulary or tagger_vocabulary(sentences, data.vocabulary_size)
            sentences += [sentence for corpus in listed(data.valid) for sentence in self._sentences(corpus)]
            tags = {tag for sentence in sentences for tag in sentence.tags}
            model.tags = model.tags if tags <= set(model.tags or ()) else sorted(tags)
            column = tagged[0].word_column
            model.word_column = None if column == int(is_conllu(tagged[0].conll or "")) else column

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
                base=self._base,
                utt2spk=corpus.utt2spk,
                cmvn=corpus.cmvn,
                states=corpus.states,
                frame_period=corpus.frame_period,
                commands="all" if self._data.allow_scp_commands else "specifier",
            )
        )
        return self.tables[-1]
