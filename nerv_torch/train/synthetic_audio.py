"""A made-up corpus of recordings and transcripts, for the demo and the tests. It is not speech."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import soundfile

from ..io.source import Array
from ..io.streams import PathLike

WORDS = ("zero", "one", "two", "four", "five", "six", "seven", "eight", "nine", "go", "stop", "left", "right")
_RATE = 16_000
_LETTERS = sorted(set("".join(WORDS)))


def _letter(letter: str, pitch: float, scale: float, seconds: float) -> Array:
    """A vowel-like sound: the harmonics of `pitch`, shaped by the letter's two formants times `scale`."""
    low, high = divmod(_LETTERS.index(letter), 5)
    formants = scale * np.array([[300 * 1.45**low], [1400 * 1.3**high]])
    harmonics = pitch * np.arange(1, int(5000 / pitch))
    gains = np.exp(-0.5 * ((harmonics - formants) / (60 + 0.05 * formants)) ** 2).sum(0)
    times = np.arange(int(seconds * _RATE), dtype=np.float32) / _RATE
    waves = np.sin(2 * np.pi * harmonics[gains > 0.01, None].astype(np.float32) * times)
    sound: Array = gains[gains > 0.01] @ waves * np.hanning(len(times)) ** 0.3
    return sound


def write_recordings(folder: PathLike, speakers: range, utterances: int = 15) -> None:
    """Writes `utterances` of one to four `WORDS` for each of the numbered `speakers`, as NAME.wav and NAME.txt.

    Each letter is a sound of its own. A speaker has a pitch, a pace and a scale of formants, and there is noise.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for speaker in speakers:
        random = np.random.default_rng(speaker)
        pitch, pace, scale = random.uniform([90, 0.08, 0.95], [220, 0.11, 1.05])
        for number in range(utterances):
            text = " ".join(random.choice(WORDS, random.integers(1, 5)))
            lengths = pace * random.uniform(0.8, 1.2, len(text) + 2)
            sounds = [
                np.zeros(int(1.5 * seconds * _RATE)) if letter == " " else _letter(letter, pitch, scale, seconds)
                for letter, seconds in zip(f" {text} ", lengths, strict=True)
            ]
            samples = np.concatenate(sounds)
            samples = samples / np.abs(samples).max() + 0.03 * random.standard_normal(len(samples))
            name = f"speaker{speaker:02}-{number:02}"
            soundfile.write(folder / f"{name}.wav", random.uniform(0.2, 0.7) * samples, _RATE, "PCM_16")
            (folder / f"{name}.txt").write_text(f"{text}\n", encoding="utf-8")
