"""Transcripts as text, JSON, CTM, SRT subtitles or a Praat TextGrid.

Each function yields its text in parts, as early as it can, and goes through an utterance's words only once.
"""

from __future__ import annotations

import itertools
import json
import textwrap
from collections.abc import Callable, Iterable, Iterator

from ..decode import Word
from .transcript import Transcript

_CUE_LINE, _CUE_SECONDS = 42, 7.0  # a subtitle has at most two lines of that many characters, and that length
_CUE_PAUSE, _CUE_LINGERS = 0.8, 0.5  # a longer pause ends it; it then stays up for a moment


def as_text(transcripts: Iterable[Transcript]) -> Iterator[str]:
    """A line for each: its key and its words, as in Kaldi's `text`."""
    for transcript in transcripts:
        yield transcript.key
        yield from (f" {word.text}" for word in transcript.words)
        yield "\n"


def as_json(transcripts: Iterable[Transcript]) -> Iterator[str]:
    """One array, with an object on a line for each."""

    def objects(name: str, words: Iterable[Word]) -> list[dict[str, str | float]]:
        return [{name: w.text, "start": w.start, "end": w.end, "confidence": round(w.confidence, 4)} for w in words]

    yield "["
    for number, transcript in enumerate(transcripts):
        words, tokens = objects("word", transcript.words), objects("token", transcript.tokens)
        entry = {name: getattr(transcript, name) for name in ("key", "recording", "start", "end")}
        entry |= {"text": " ".join(str(word["word"]) for word in words), "words": words}
        yield "," * (number > 0) + "\n" + json.dumps(entry | ({"tokens": tokens} if tokens else {}), ensure_ascii=False)
    yield "\n]\n"


def as_ctm(transcripts: Iterable[Transcript]) -> Iterator[str]:
    """NIST's line for each word: the recording, channel 1, the start, the duration, the word and its confidence."""
    for transcript in transcripts:
        for text, start, end, confidence in transcript.words:
            start, end = round(start, 2), round(end, 2)
            yield f"{transcript.recording} 1 {start:.2f} {max(end - start, 0.01):.2f} {text} {confidence:.3f}\n"


def as_srt(transcripts: Iterable[Transcript]) -> Iterator[str]:
    """The subtitles of one recording, whose utterances come in the order of time."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"

    for number, (words, end) in enumerate(itertools.chain.from_iterable(map(_cues, transcripts)), 1):
        yield f"{number}\n{clock(words[0].start)} --> {clock(end)}\n" + "\n".join(_lines(words)) + "\n\n"


def _lines(words: list[Word]) -> list[str]:
    text = " ".join(word.text for word in words)
    return textwrap.wrap(text, _CUE_LINE, break_long_words=False, break_on_hyphens=False)


def _cues(transcript: Transcript) -> Iterator[tuple[list[Word], float]]:
    """The words of each subtitle, and when it goes."""
    cue: list[Word] = []
    for word in transcript.words:
        is_late = cue and (word.start - cue[-1].end > _CUE_PAUSE or word.end - cue[0].start > _CUE_SECONDS)
        if is_late or (cue and len(_lines([*cue, word])) > 2):
            yield cue, min(cue[-1].end + _CUE_LINGERS, word.start)
            cue = []
        cue.append(word)
    if cue:
        yield cue, min(cue[-1].end + _CUE_LINGERS, transcript.end)


def as_textgrid(transcripts: Iterable[Transcript]) -> Iterator[str]:
    """One utterance in Praat's long text form, with the tiers "words" and "tokens"."""
    for transcript in transcripts:
        yield from _textgrid(transcript)


def _textgrid(transcript: Transcript) -> Iterator[str]:
    span = f"xmin = {transcript.start}\nxmax = {transcript.end}\n"
    yield f'File type = "ooTextFile"\nObject class = "TextGrid"\n\n{span}tiers? <exists>\nsize = 2\nitem []:\n'
    for tier, (name, words) in enumerate((("words", transcript.words), ("tokens", transcript.tokens)), 1):
        edges = [transcript.start, *(time for word in words for time in (word.start, word.end)), transcript.end]
        texts = [*(text for word in words for text in ("", word.text.replace('"', '""'))), ""]
        intervals = [(a, b, text) for (a, b), text in zip(itertools.pairwise(edges), texts, strict=True) if a < b]
        head = f'class = "IntervalTier"\nname = "{name}"\n{span}intervals: size = {len(intervals)}\n'
        yield f"    item [{tier}]:\n" + textwrap.indent(head, " " * 8)
        for number, (start, end, text) in enumerate(intervals, 1):
            body = f'xmin = {start}\nxmax = {end}\ntext = "{text}"\n'
            yield f"        intervals [{number}]:\n" + textwrap.indent(body, " " * 12)


FORMATS: dict[str, Callable[[Iterable[Transcript]], Iterator[str]]] = {
    "text": as_text,
    "json": as_json,
    "ctm": as_ctm,
    "srt": as_srt,
    "textgrid": as_textgrid,
}
