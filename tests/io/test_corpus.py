import gzip
import json

import pytest

from nerv_torch.io import FormatError
from nerv_torch.io.audio import Command
from nerv_torch.io.corpus import Utterance, find_splits, read_corpus
from nerv_torch.io.lexicon import read_lexicon


@pytest.fixture(params=["plain", "windows"])
def write(request, tmp_path):
    """Writes files by name, as they are or with a byte order mark, CRLF and a blank line."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            saved = text if request.param == "plain" else "\ufeff" + (text + "\n").replace("\n", "\r\n")
            (tmp_path / name).write_bytes(saved.encode())
        return tmp_path

    return write


def test_an4(data):
    train, valid = find_splits(data / "an4")
    corpus, key = read_corpus(train), "fash-an251"
    assert (len(corpus), valid) == (948, None)
    assert corpus[0] == Utterance(key, str(data / "an4/audio/fash/fash-an251.flac"), "YES", "fash", 0, None, key)
    assert read_lexicon(data / "an4/an4.dic")["A"] == [("AH",), ("EY",)]


def test_a_kaldi_folder_with_segments(write):
    top = write(
        {
            "data/dev/wav.scp": "r1 audio/my talk.wav\nr2\tsox x.sph -t wav - |\n",
            "data/dev/segments": "a r1 0 1.5\nb r1 1.5 -1\nc r2 2 3\n",
            "data/dev/text": "b\na\tça va\nz lost\n",
            "data/dev/utt2spk": "a anne\nb bob\n",
            "audio/my talk.wav": "",
        }
    )
    corpus, audio = read_corpus(top / "data/dev"), str(top / "audio/my talk.wav")
    assert corpus == [
        Utterance("a", audio, "ça va", "anne", 0, 1.5, "r1"),
        Utterance("b", audio, "", "bob", 1.5, None, "r1"),
        Utterance("c", Command("sox x.sph -t wav -", None, False), None, None, 2, 3, "r2"),
    ]
    assert corpus.notes == [f"1 transcripts in {top}/data/dev/text have no audio, such as z"]
    assert read_corpus("data/dev/wav.scp", base=top, commands=True)[2].audio[1:] == (str(top), True)


def test_json_lines(write):
    rows = [
        {"audio_filepath": "x/a.wav", "text": "你好", "offset": 1, "duration": 2.5, "speaker": 7},
        {"audio_filepath": "x/a.wav", "text": "", "offset": 4},
        {"audio_filepath": "/b.wav"},
    ]
    top = write({"list.json": "".join(json.dumps(row) + "\n" for row in rows), "x/a.wav": "", "info.json": "{}"})
    assert read_corpus(top) == [
        Utterance("a-0001", str(top / "x/a.wav"), "你好", "7", 1, 3.5, "a"),
        Utterance("a-0002", str(top / "x/a.wav"), "", None, 4, None, "a"),
        Utterance("b", "/b.wav", None, None, 0, None, "b"),
    ]


def test_common_voice(write):
    table = 'client_id\tpath\tsentence\tage\nc1\ta.mp3\t"Go, she said\t\n\tb.mp3\t"say ""no"""\t\n'
    top = write({"train.tsv": table, "dev.tsv": table, "validated.tsv": table, "clips/a.mp3": ""})
    assert find_splits(top) == (str(top / "train.tsv"), str(top / "dev.tsv"))
    assert [utterance[:4] for utterance in read_corpus(top / "train.tsv")] == [
        ("a", str(top / "clips/a.mp3"), '"Go, she said', "c1"),
        ("b", str(top / "clips/b.mp3"), 'say "no"', None),
    ]
    with pytest.raises(FormatError, match=r"several manifests; name one of dev\.tsv, train\.tsv"):
        read_corpus(top)


@pytest.mark.parametrize(
    "table",
    [
        'file_name,transcription\nx/a.wav,"one, two"\ny/a.wav,\n',
        "My recordings\nText;File Name;duration\none, two;x\\a.wav;1500\n;;\n;y\\a.wav;900\n",
        ',"file_name","text"\n0, x/a.wav, "one, two"\n1,y/a.wav\n',
    ],
)
def test_metadata_csv(write, table):
    top = write({"metadata.csv": table, "x/a.wav": "", "train/b.wav": ""})
    assert find_splits(top) == (str(top), None)
    assert read_corpus(top) == [
        Utterance("x/a", str(top / "x/a.wav"), "one, two", recording="x/a"),
        Utterance("y/a", str(top / "y/a.wav"), None, recording="y/a"),
    ]


def test_files_with_their_text_beside_them(write):
    files = {"19/198/19-198-0.flac": "", "19/198/19-198.trans.txt": "19-198-0 CHAPTER ONE\n", "._x.wav": ""}
    top = write(files | {"my talk.WAV": "", "my talk.txt": "two\nlines\n", "mute.m4a": "", "README.txt": "hello"})
    (top / "19/loop").symlink_to(top)
    found = [(utterance.key, utterance.text, utterance.speaker) for utterance in read_corpus(top)]
    assert found == [("mute", None, None), ("my_talk", "two lines", None), ("19-198-0", "CHAPTER ONE", "19")]
    assert read_corpus(top / "my talk.WAV") == read_corpus(top)[1:2]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["train/a.wav", "valid/a.wav", "test/a.wav"], ("train", "valid")),
        (["train-clean-100/a.wav", "dev-clean/a.wav", "test-clean/a.wav"], ("train-clean-100", "dev-clean")),
        (["train/a.wav", "train.jsonl", "train_sp/a.wav", "devices/a.wav"], ("train.jsonl", None)),
        (["train.wav", "trains/a.wav"], ("", None)),
    ],
)
def test_splits(write, names, expected):
    top = write(dict.fromkeys(names, ""))
    assert find_splits(top) == tuple(None if name is None else str(top / name) for name in expected)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav.scp": "a a.wav\na b.wav\n"}, r"wav\.scp, line 2: the key 'a' comes twice"),
        ({"wav.scp": "a.wav\n"}, "expected a key and an audio file"),
        ({"wav.scp": "a a.wav\n", "segments": "u a 0,5 1\n"}, "a start and an end for 'u'"),
        ({"wav.scp": "a a.wav\n", "segments": "u b 0 1\n"}, "'b', which wav.scp does not list"),
        ({"metadata.csv": "a.wav,hello\n"}, "expected a header"),
        ({"metadata.csv": "file_name,text\na.wav,one, two\n"}, "line 2: .*needs quotes"),
        ({"metadata.csv": 'file_name,text\na.wav,"one\nb.wav,two\n'}, "line 2: cannot read the row"),
        ({"manifest.jsonl": '{"audio_filepath": "a.wav"}\n{"text": "b"}\n'}, "line 2: it names no audio"),
        ({"manifest.jsonl": '{"audio_filepath": "a.wav", "offset": -1}\n'}, "line 1: 'offset' must be seconds"),
        ({"manifest.jsonl": "[\n"}, "line 1: expected one JSON object"),
        ({"a.wav": "", "list.csv": "path;start\na.wav;0,5\n"}, r"list\.csv, line 2: 'start' must be seconds"),
        ({"a.wav": "", "list.tsv": "path\ttext\ra.wav\tone\r"}, "not in CR alone"),
        ({"a.wav": "", "list.json": '[{"audio_filepath": "a.wav"}]'}, "line 1: expected one JSON object"),
        ({"metadata.csv": "file_name,text\na.wav,one\0\n"}, "line 2: 'text' has a NUL"),
        ({"notes.txt": "hello"}, "holds no recordings"),
    ],
)
def test_a_bad_corpus_is_named(write, files, message):
    with pytest.raises(FormatError, match=message):
        read_corpus(write(files))


def test_other_tables_and_json_beside_the_audio_are_no_manifests(write):
    files = {"a.json": '{\n"file": "a.wav"\n}', "a.tsv": "start\tend\ttext\n0\t1\ta file\n", "b.csv": "name\na.wav\n"}
    assert [utterance.text for utterance in read_corpus(write(files | {"a.wav": "", "a.txt": "one"}))] == ["one"]


def test_lexicons(write):
    lines = ";;; CMUdict\nA  AH\nA(2)\tEY # a letter\nA AH\ne\u0301 0.5 E 1\n(2) t u |\n"
    top = write({"lexicon": lines, "bad": "a a\nb\n", "empty": ""})
    expected = {"A": [("AH",), ("EY",)], "é": [("E", "1")], "(2)": [("t", "u")]}
    (top / "packed.gz").write_bytes(gzip.compress((top / "lexicon").read_bytes()))
    assert read_lexicon(top / "lexicon") == read_lexicon(top / "packed.gz") == expected
    with pytest.raises(FormatError, match=r"bad, line 2: .*not only 'b'"):
        read_lexicon(top / "bad")
    with pytest.raises(FormatError, match="no words"):
        read_lexicon(top / "empty")
