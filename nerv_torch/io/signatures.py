"""Telling what a file is from its first bytes, to describe it or to explain why a reader failed on it."""

from __future__ import annotations

import re
import struct

from .source import EntryError, FormatError, Source

_KEY = rb"\s*[^\0- ]+[ \t]+"
_ENTRY = rb"(?:%s)?(?:\0B)?\s*" % _KEY  # an object, alone or as the first of an archive
_END = rb"[ \t]*(?:\r?\n|\Z)"

PROTOTYPE = "an nnet1 prototype, which holds no weights (nnet-initialize makes a model of it)"
# Kaldi's other model files, each by a token that only it has at its start. After a transition model, the token that
# follows tells which acoustic model a .mdl file holds.
KALDI_MODELS = {
    "TransitionModel": "a Kaldi transition model, alone or with an acoustic model (.mdl)",
    "NnetProto": PROTOTYPE,
    "Nnet3": "a Kaldi nnet3 model",
    "NumComponents": "a Kaldi nnet2 model",
    "DIMENSION": "a Kaldi GMM model",
    "DiagGMM": "a Kaldi diagonal GMM",
    "FullGMM": "a Kaldi full-covariance GMM",
    "SGMM": "a Kaldi SGMM model",
    "IvectorExtractor": "a Kaldi i-vector extractor",
    "Topology": "a Kaldi HMM topology",
}
# Files that no reader here takes, by description.
FOREIGN = {
    "audio (WAV)": rb"(?:%s)?(?:RIFF|RIFX|RF64)(?s:.{4})WAVE" % _KEY,
    "audio (FLAC)": rb"fLaC[\0\x80]",
    "audio (NIST SPHERE)": rb"NIST_1A\s",
    "audio (Ogg)": rb"OggS\0",
    "audio (MP3)": rb"ID3[\x02-\x04]\0|\xff[\xe3\xf3\xfb]",
    "audio (AIFF, AU or MP4)": rb"FORM(?s:.{4})AIF|\.snd\0|\0\0\0.ftyp",
    "an archive of Kaldi nnet3 examples (egs)": _ENTRY + rb"<Nnet3\w*Eg>",
    "an archive of Kaldi nnet2 examples (egs)": _ENTRY + rb"<\w*NnetExample>",
    **{kind: _ENTRY + rb"(?:<Nnet>\s+)?<%s>" % token.encode() for token, kind in KALDI_MODELS.items()},
    PROTOTYPE: rb"(?i)\s*(?:<NnetProto>|<\w+>\s+<(?:In|Out)putDim>)",  # its first line may be missing
    "a Kaldi decision tree": _ENTRY + rb"ContextDependency ",
    "a Kaldi lattice or FST": _ENTRY + rb"\xd6\xfd\xb2\x7e|\s*[^\0- ]+\s*\n\d+[ \t]\d+[ \t]\d+[ \t][^\n]*,",
    "a Kaldi sparse or packed matrix": _ENTRY + rb"(?:SM|SV|FP|DP) \x04",
    "a Kaldi segments file": _KEY + rb"[^\0- ]+[ \t]+\d+\.\d+[ \t]+\d+\.\d+" + _END,
    "an HTK model definition or prototype": rb"\s*~[ohv]\s",
    "a NumPy array (.npy)": rb"\x93NUMPY",
    "a zip file, such as a PyTorch checkpoint or .npz": rb"PK\x03\x04",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an HDF5 file": rb"\x89HDF",
    "compressed with bzip2, xz or zstd, where only gzip is read": rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "a Git LFS pointer, whose content `git lfs pull` fetches": rb"version https://git-lfs",
    "UTF-16 text, which must be saved as UTF-8": rb"\xff\xfe|\xfe\xff",
}
# The formats that are read: each one's description and signature. The first that matches counts.
_FORMATS = {
    "nerv": ("a NERV chunk file", rb"\s*\[\d{13}\]"),
    "nnet1": ("a Kaldi nnet1 model", rb"(\0B|\s*)<\w+>\s"),
    "mlf": ("an HTK master label file (mlf:FILE)", rb"\s*#!MLF!#"),
    "safetensors": ("a safetensors file", rb'(?s).{4}\0{4}\{\s*"'),
    "kaldi object": ("one Kaldi object with no key", rb"\0B|\s*\[\s"),
    "htk script": ("an HTK script (htk:FILE)", rb"\s*[^\s=\0]+=[^\0]+$|\s*[^\s\0]+\.\w+(\[\d+,\d+\])?[\"']?" + _END),
    "kaldi archive": ("an archive (ark:FILE)", rb"\s*[^\0- ]+\s+(\0B|\[(?![A-Za-z])|-?\d+(\s|$))"),
    "words": (
        "a table of words, such as transcripts or utt2spk",
        _KEY + rb"[^\0- \d+-](?:[^\0\n/|.:]|[.:](?!\w))*" + _END,
    ),
    "kaldi script": ("a script (scp:FILE)", _KEY + rb"[^\0- ][^\0]*$"),
    "htk": ("an HTK parameter file (listed in htk:SCRIPT)", rb"(?!)"),  # told by its size
}


def _has_htk_size(source: Source) -> bool:
    """Whether the start, taken as an HTK header, accounts for the file's size, with or without a checksum."""
    headers = [struct.unpack_from(order + "i4xh", source.start) for order in "><" if len(source.start) >= 12]
    return any(width > 0 and (source.size or 0) - 12 - frames * width in (0, 2) for frames, width in headers)


def identify(source: Source) -> str | None:
    """A key of `_FORMATS` or of `FOREIGN`, or None. It is a guess, so no valid file may be refused for it."""
    if _has_htk_size(source):
        return "htk"
    signatures = FOREIGN | {name: signature for name, (_, signature) in _FORMATS.items()}
    return next((name for name, signature in signatures.items() if re.match(signature, source.start)), None)


def starts_with_token(source: Source) -> bool:
    """Whether it starts as all Kaldi's models do, with a token such as `<Nnet>`."""
    return bool(re.match(_FORMATS["nnet1"][1], source.start))


def description(kind: str) -> str:
    """What `identify` gave, in words."""
    return _FORMATS[kind][0] if kind in _FORMATS else kind


def explain(error: FormatError, source: Source, expected: str | None) -> FormatError:
    """The error to raise when the reader of the format `expected` has failed: it names a file of another kind."""
    kind = identify(source)
    if kind is None or kind == expected or isinstance(error, EntryError):
        return error
    if expected is None:
        named = "this is " in str(error)  # by the reader itself
        return FormatError(f"{error}; this is {kind}") if kind in FOREIGN and not named else error
    subject = f" ({source.subject})" if source.subject and expected == "kaldi object" else ""
    offset = "; an object inside it is named with its offset, as in FILE:OFFSET"
    hint = offset if (kind, expected) == ("kaldi archive", "kaldi object") else ""
    return FormatError(f"{source.name}{subject}: this is {description(kind)}, not {description(expected)}{hint}")
