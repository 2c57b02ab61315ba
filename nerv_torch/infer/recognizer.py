"""From audio to words and their times."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch

from ..data import UtteranceError
from ..decode import LanguageModel, Word
from ..io.audio import audio_blocks
from ..io.corpus import Utterance
from ..io.lexicon import read_lexicon
from ..io.source import Array
from ..io.streams import PathLike
from ..layers.features import FRAME_RATE
from ..model import Model, load_model
from .alignment import Aligner
from .inputs import checked_samples
from .live import LiveTranscriber
from .pieces import pieces
from .predictor import Predictor
from .searches import choose_search
from .transcript import Frames, Transcript, widened

OnError = Callable[[Exception], None] | None

_PIECE_SECONDS, _SHORTEST, _LONGEST = 15.0, 1.0, 30.0  # the first is for a model that does not know its utterances'
_BATCH_SECONDS, _BATCH_SCORES = 400, 1 << 24  # how much is read ahead, to batch pieces of like length


class _Job(NamedTuple):
    """An utterance on its way. Reading its `blocks` may fail."""

    transcript: Transcript
    blocks: Iterable[Array]
    text: str | None


class Recognizer:
    """Transcribes and aligns audio with a model that `train` made from recordings.

    It uses beam search if there is a lexicon or a language model, and greedy search otherwise. Threads may share it.

    Args:
        model: a run's folder, a model file or a `Model`.
        lexicon: a file of the words to find, in place of the model's own. A model of characters or subwords needs only
            the words from it.
        lm: an ARPA file. With no lexicon, its words are spelled in the model's characters or subwords.
        greedy: takes each frame's best token, even if the model has a lexicon.
        options: `beam`, `threshold`, `lm_weight` and `word_score`, as for `decode.CtcSearch`.
        device, precision: as in `Predictor`.
    """

    def __init__(
        self,
        model: Model | PathLike,
        *,
        lexicon: PathLike | None = None,
        lm: LanguageModel | PathLike | None = None,
        greedy: bool = False,
        device: str | torch.device = "auto",
        precision: str = "fp32",
        **options: Any,
    ) -> None:
        self.model = loaded = model if isinstance(model, Model) else load_model(model)
        if loaded.tokens is None or loaded.sample_rate is None:
            name = "the model" if loaded is model else model
            raise ValueError(f"{name} was not trained on recordings and transcripts, so it has no words; use `forward`")
        self.sample_rate, self._tokens = loaded.sample_rate, loaded.tokens
        words = None if lexicon is None else read_lexicon(lexicon)
        lm = lm if isinstance(lm, LanguageModel | None) else LanguageModel.load(lm)
        self._search = choose_search(self._tokens, words, lm, greedy, options)
        self._aligner = Aligner(self._tokens, words)
        self._predictor = Predictor(loaded, "network", device=device, precision=precision)
        self._stride = self._predictor.stride * (self.sample_rate // FRAME_RATE)  # in samples
        self._piece_seconds = min(max(loaded.utterance_seconds or _PIECE_SECONDS, _SHORTEST), _LONGEST)

    @property
    def streams(self) -> bool:
        """Whether the model can transcribe audio as it arrives."""
        return self._predictor.streams

    def transcribe(self, audio: Any, sample_rate: int | None = None) -> Transcript:
        """The words in a recording of any length.

        Args:
            audio: a file, an `Utterance` of a corpus, or samples: a vector of floats from -1 to 1 or of int16, or an
                iterator of such vectors.
            sample_rate: of the samples, if it is not the model's.
        """
        return next(self._transcribed([self._job(audio, sample_rate)], None))

    def transcribe_all(self, recordings: Iterable[Any], on_error: OnError = None) -> Iterator[Transcript]:
        """Yields a `Transcript` for each of the `recordings`, in order. They run in batches.

        Each is what `transcribe` takes. With `on_error`, one that fails is left out, and that function gets its error.
        """
        return self._transcribed(map(self._job, recordings), on_error)

    def align(self, audio: Any, text: str, sample_rate: int | None = None) -> Transcript:
        """The times of the words of `text`, and of their tokens. `audio` and `sample_rate` are as in `transcribe`."""
        return next(self._aligned([self._job(audio, sample_rate)._replace(text=text)], None))

    def align_all(self, utterances: Iterable[Utterance], on_error: OnError = None) -> Iterator[Transcript]:
        """`align` for each of the `utterances` of a corpus. `on_error` is as in `transcribe_all`."""
        return self._aligned(map(self._job, utterances), on_error)

    def stream(self) -> LiveTranscriber:
        """For audio that arrives a little at a time. Raises ValueError unless the model `streams`."""
        return LiveTranscriber(
            self._predictor.stream(), self._search.stream(), self._tokens.blank, self.sample_rate, self._stride
        )

    def _job(self, audio: Any, sample_rate: int | None = None) -> _Job:
        if isinstance(audio, str | os.PathLike):
            name = "_".join(Path(audio).stem.split())
            audio = Utterance(name, audio, recording=name)
        if not isinstance(audio, Utterance):
            return _Job(Transcript("audio", "audio", 0.0, 0.0), self._blocks(audio, sample_rate), None)
        blocks = audio_blocks(audio.audio, self.sample_rate, audio.start, audio.end)
        return _Job(Transcript(audio.key, audio.recording or audio.key, audio.start, audio.start), blocks, audio.text)

    def _blocks(self, audio: Any, sample_rate: int | None) -> Iterator[Array]:
        blocks = map(checked_samples, audio if isinstance(audio, Iterator) else [audio])
        if sample_rate is None or sample_rate == self.sample_rate:
            yield from blocks
        else:
            resampler = soxr.ResampleStream(sample_rate, self.sample_rate, 1)
            yield from (resampler.resample_chunk(np.ascontiguousarray(block)) for block in blocks)
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)

    def _transcribed(self, jobs: Iterable[_Job], on_error: OnError) -> Iterator[Transcript]:
        def words(batch: Sequence[Frames]) -> list[list[Word]]:
            found = self._search.map(frames.log_probs for frames in batch)
            return [frames.timed(hypothesis.words) for frames, hypothesis in zip(batch, found, strict=True)]

        for job, parts in self._run(jobs, words, on_error):
            transcript = job.transcript
            transcript.words = widened([word for part in parts for word in part], transcript.start, transcript.end)
            yield transcript

    def _aligned(self, jobs: Iterable[_Job], on_error: OnError) -> Iterator[Transcript]:
        for job, parts in self._run(jobs, list, on_error):
            transcript = job.transcript
            try:
                transcript.words, transcript.tokens = self._aligner(parts, job.text, transcript.start, transcript.end)
            except ValueError as error:
                _report(UtteranceError(transcript.key, str(error)), on_error)
            else:
                yield transcript

    def _run(
        self, jobs: Iterable[_Job], convert: Callable[[Sequence[Frames]], list[Any]], on_error: OnError
    ) -> Iterator[tuple[_Job, list[Any]]]:
        """Each job, with what `convert` makes of its pieces' scores. A batch may span jobs, or be part of one."""
        rate, batch = self.sample_rate, list[tuple[float, Array, list[Any]]]()
        limit = min(_BATCH_SECONDS * rate, _BATCH_SCORES * self._stride / len(self._tokens))
        read: list[tuple[_Job, list[Any]]] = []  # the jobs whose last pieces are in the batch
        held = 0

        def flush() -> Iterator[tuple[_Job, list[Any]]]:
            nonlocal held
            outputs = self._predictor.map(("", samples) for _, samples, _ in batch)
            frames = [
                Frames.of(logits, start, start + len(samples) / rate, self._stride / rate)
                for (start, samples, _), (_, logits) in zip(batch, outputs, strict=True)
            ]
            for (_, _, parts), result in zip(batch, convert(frames), strict=True):
                parts.append(result)
            yield from read
            del batch[:], read[:]
            held = 0

        for job in jobs:
            parts: list[Any] = []
            failures: list[Exception] = []
            for piece in pieces(self._reading(job, failures), rate, self._piece_seconds):
                batch.append((job.transcript.start + piece.start / rate, piece.samples, parts))
                if (held := held + len(piece.samples) + rate // 10) > limit:
                    yield from flush()
            if not failures:
                read.append((job, parts))
            else:
                yield from () if on_error else flush()
                _report(failures[0], on_error)
        yield from flush()

    def _reading(self, job: _Job, failures: list[Exception]) -> Iterator[Array]:
        """The job's blocks, up to any failure. They move the end of its transcript."""
        count = 0
        try:
            for block in job.blocks:
                count += len(block)
                yield block
        except (ValueError, OSError) as error:
            failures.append(error)
        job.transcript.end = round(job.transcript.start + count / self.sample_rate, 3)


def _report(error: Exception, on_error: OnError) -> None:
    if on_error is None:
        raise error
    on_error(error)
