"""Corpora of recordings and transcripts: Kaldi's folders, manifests, and audio files with their text beside them."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from . import manifest
from .audio import AudioSource, Command
from .source import FormatError
from .streams import PathLike, is_command, open_file, resolve, split_fields, text_lines

# libsndfile does not read those of the second line. They count as audio so that they are named, not passed over.
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".aif", ".aiff", ".aifc", ".au", ".caf"),
    *(".w64", ".rf64", ".m4a", ".aac", ".wma", ".amr", ".webm", ".mp4"),
)
_TRAIN = re.compile(r"train(?:ing)?([-_.].*)?")
_VALID = re.compile(r"(?:dev|val|valid|validation)([-_.].*)?")


class Utterance(NamedTuple):
    """`read_audio(audio, sample_rate, start, end)` gives its samples."""

    key: str  # unique in its corpus, with no white space
    audio: AudioSource
    text: str | None = None  # None where it is missing, and "" where nothing is said
    speaker: str | None = None
    start: float = 0.0  # in seconds
    end: float | None = None
    recording: str = ""  # the name of the whole recording, as a CTM file has it


class Corpus(list[Utterance]):
    """Utterances, and `notes` of what the user should know though it stops nothing."""

    notes: Sequence[str] = ()


class _Finder:
    """Finds a listed file in one of several folders. A list starts all its paths at one, so that one is tried first."""

    def __init__(self, folder: str, base: PathLike | None) -> None:
        own = os.path.abspath(folder)
        above = os.path.dirname(own)
        self._folders = [own, os.path.join(own, "clips"), os.path.abspath(base or above), above]
        self._folders += [os.path.dirname(above), os.getcwd()]
        self._chosen: str | None = None

    def __call__(self, name: str) -> str:
        if os.path.isabs(name):
            return name
        if "\\" in name and not any(os.path.exists(os.path.join(folder, name)) for folder in self._folders):
            name = name.replace("\\", "/")  # listed on Windows
        if self._chosen is None:
            file = re.sub(r":\d+$", "", name)  # an archive, for its entry
            self._chosen = next((at for at in self._folders if os.path.isfile(os.path.join(at, file))), None)
        return os.path.join(self._chosen or self._folders[0], name)


def read_table(path: PathLike, errors: str = "strict") -> dict[str, str]:
    """A file of `key rest of the line`, such as Kaldi's `text`. `errors` is as in `bytes.decode`."""
    table: dict[str, str] = {}
    with open_file(path) as source:
        for number, line in text_lines(source, errors):
            key, rest = [*split_fields(line, 1), ""][:2]
            if key in table:
                raise FormatError(f"{source.name}, line {number}: the key {key!r} comes twice")
            table[key] = rest
    return table


def _segment(path: str, key: str, line: str, recordings: dict[str, AudioSource]) -> tuple[str, float, float | None]:
    try:
        recording, start, end = split_fields(line)
        times = float(start), None if float(end) == -1 else float(end)
    except ValueError:
        raise FormatError(f"{path}: expected a recording, a start and an end for {key!r}, not {line!r}") from None
    if recording not in recordings:
        raise FormatError(f"{path}: {key!r} is part of {recording!r}, which wav.scp does not list")
    return recording, *times


def _read_kaldi_folder(folder: str, base: PathLike | None, commands: bool) -> Corpus:
    script, text, utt2spk, segments = (os.path.join(folder, n) for n in ("wav.scp", "text", "utt2spk", "segments"))
    find, recordings = _Finder(folder, base), dict[str, AudioSource]()
    for key, name in read_table(script, "surrogateescape").items():
        if not name:
            raise FormatError(f"{script}: expected a key and an audio file, not only {key!r}")
        command = Command(name[:-1].strip(), None if base is None else os.fspath(base), commands)
        recordings[key] = command if is_command(name) else find(name)
    texts, speakers = (read_table(path) if os.path.isfile(path) else {} for path in (text, utt2spk))
    if os.path.isfile(segments):
        parts = {key: _segment(segments, key, line, recordings) for key, line in read_table(segments).items()}
    else:
        parts = {key: (key, 0.0, None) for key in recordings}
    corpus = Corpus(
        Utterance(key, recordings[recording], texts.get(key), speakers.get(key) or None, start, end, recording)
        for key, (recording, start, end) in parts.items()
    )
    if unused := [key for key in texts if key not in parts]:
        corpus.notes = [f"{len(unused)} transcripts in {text} have no audio, such as {unused[0]}"]
    return corpus


def _recording_names(paths: Sequence[str]) -> dict[str, str]:
    """By path: the file's name without its suffix, or as much more of the path as tells all the files apart."""
    paths = list(dict.fromkeys(paths))
    names = [os.path.splitext(os.path.basename(path))[0] for path in paths]
    if len(set(names)) < len(paths):
        common = len(os.path.commonpath(paths).rstrip("/")) + 1
        names = [os.path.splitext(path[common:])[0] for path in paths]
        if len(set(names)) < len(paths):
            names = [path[common:] for path in paths]
    return dict(zip(paths, names, strict=True))


def _named(rows: Sequence[manifest.Row]) -> Corpus:
    """A row with no key gets its recording's name. Where keys repeat, they are numbered."""
    recordings = {path: "_".join(name.split()) for path, name in _recording_names([r.audio for r in rows]).items()}
    keys = ["_".join((row.key or "").split()) or recordings[row.audio] for row in rows]
    counts, numbers = collections.Counter(keys), collections.Counter[str]()
    corpus = Corpus()
    for name, row in zip(keys, rows, strict=True):
        key = name
        while counts[name] > 1 and key in counts:
            numbers[name] += 1
            key = f"{name}-{numbers[name]:04d}"
        corpus.append(Utterance(key, row.audio, row.text, row.speaker, row.start, row.end, recordings[row.audio]))
    return corpus


def _read_manifest(path: str, base: PathLike | None) -> Corpus:
    find = _Finder(os.path.dirname(path), base)
    return _named([row._replace(audio=find(row.audio)) for row in manifest.read_manifest(path)])


def _rows_beside(folder: str, audio: Sequence[str], names: Sequence[str]) -> Iterator[manifest.Row]:
    """The `audio` files of a folder, with the transcripts that are among its `names`."""
    listed: dict[str, str] = {}
    for name in names:
        if name.endswith(".trans.txt"):
            listed |= read_table(os.path.join(folder, name))
    texts = {name[:-4]: name for name in names if name.lower().endswith(".txt")}
    for name in audio:
        stem = os.path.splitext(name)[0]
        text, speaker = listed.get(stem), stem.partition("-")[0] if stem in listed else None
        if text is None and (beside := texts.get(stem) or texts.get(name)):
            with open_file(os.path.join(folder, beside)) as source:
                text = " ".join(line for _, line in text_lines(source, errors="strict"))
        yield manifest.Row(None, os.path.join(folder, name), text, speaker, 0.0, None)


def _read_files(top: str) -> Corpus:
    def refuse(error: OSError) -> None:
        raise error

    rows, seen = list[manifest.Row](), set[str]()
    for folder, folders, names in os.walk(os.path.abspath(top), onerror=refuse, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        names = sorted(name for name in names if not name.startswith("."))
        rows += _rows_beside(folder, [name for name in names if name.lower().endswith(AUDIO_SUFFIXES)], names)
    return _named(rows)


def _is_manifest(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(manifest.SUFFIXES) and not name.startswith(".")


def _own_manifests(folder: str) -> list[str]:
    """Those named as the manifest of a whole folder, whatever else it holds."""
    names = sorted(name for name in os.listdir(folder) if _is_manifest(name))
    return [name for name in names if name.lower().partition(".")[0] in ("metadata", "manifest")]


def _find_manifest(folder: str) -> str | None:
    def lists_audio(name: str) -> bool:
        """A broken manifest counts too, so that its fault is reported."""
        path = os.path.join(folder, name)
        with contextlib.suppress(FormatError, IsADirectoryError):
            return any(manifest.read_manifest(path))
        with contextlib.suppress(FormatError, IsADirectoryError):
            return manifest.looks_like_manifest(path, AUDIO_SUFFIXES)
        return False

    own = [name for name in _own_manifests(folder) if not name.lower().endswith(".json") or lists_audio(name)]
    names = own or sorted(name for name in os.listdir(folder) if _is_manifest(name) and lists_audio(name))
    if len(names) > 1:
        raise FormatError(f"{folder} holds several manifests; name one of {', '.join(names)}")
    return os.path.join(folder, names[0]) if names else None


def read_corpus(path: PathLike, *, base: PathLike | None = None, commands: bool = False) -> Corpus:
    """The utterances of a corpus, in its own order. No audio is opened.

    Args:
        path: a Kaldi folder with a wav.scp; a manifest, or a folder that holds one; a folder of audio files at any
            depth, with `NAME.txt` or LibriSpeech's `*.trans.txt` beside them; or one audio file.
        base: where a relative `path` starts, and where commands run. Listed files are looked for there too.
        commands: whether the commands of a wav.scp may run when their audio is read.
    """
    path = resolve(path, base)
    folder, name = os.path.split(path)
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if name == "wav.scp" or os.path.isfile(os.path.join(path, "wav.scp")):
        corpus = _read_kaldi_folder(folder if name == "wav.scp" else path, base, commands)
    elif os.path.isdir(path):
        listing = _find_manifest(path)
        corpus = _read_manifest(listing, base) if listing else _read_files(path)
    elif _is_manifest(name):
        corpus = _read_manifest(path, base)
    else:
        stem = os.path.splitext(name)[0]
        beside = [text for text in (f"{stem}.txt", f"{name}.txt") if os.path.isfile(os.path.join(folder, text))]
        corpus = _named(list(_rows_beside(os.path.abspath(folder), [name], [] if name in beside else beside)))
    if not corpus:
        raise FormatError(f"{path} holds no recordings: expected a wav.scp, a manifest with rows, or audio files")
    return corpus


def _find_part(folder: str, pattern: re.Pattern[str]) -> str | None:
    """The best match: a plain name beats `train-clean`, and a manifest beats the folder that holds its audio."""
    ranked = collections.defaultdict(list)
    for name in sorted(os.listdir(folder)):
        is_folder = os.path.isdir(os.path.join(folder, name))
        stem = name if is_folder else os.path.splitext(name.removesuffix(".gz"))[0]
        if (is_folder or _is_manifest(name)) and (match := pattern.fullmatch(stem.lower())):
            ranked[bool(match[1]), is_folder].append(name)
    names = ranked[min(ranked)] if ranked else []
    if len(names) > 1:
        raise FormatError(f"{folder} holds {' and '.join(names)}; name the one to use, in --data or in a recipe")
    return os.path.join(folder, names[0]) if names else None


def find_splits(path: PathLike) -> tuple[str, str | None]:
    """The training corpus, and the validation corpus or None.

    `path` is a corpus, or a folder that holds one named `train`, and perhaps one named `dev` or `valid`. These may be
    folders or manifests, and their names may go on, as in `train-clean-100`.
    """
    path = os.fspath(path)
    if not os.path.isdir(path) or os.path.isfile(os.path.join(path, "wav.scp")):
        return path, None
    train = _find_part(path, _TRAIN)
    if train is None or (_own_manifests(path) and os.path.isdir(train) and not _has_listing(train)):
        return path, None
    return train, _find_part(path, _VALID)


def _has_listing(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "wav.scp")) or _find_manifest(folder) is not None
