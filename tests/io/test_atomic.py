"""A write that fails or is killed leaves the old files, and nothing else."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nerv_torch.io import KaldiWriter, atomic, read_kaldi, write_kaldi
from nerv_torch.io.streams import create_file

TABLE = {"a": np.ones((2, 3), np.float32)}
OLD = {"a.ark": "old archive", "a.scp": "old script"}
# Imports nerv_torch.io alone, which is far quicker than with torch.
KILLED = """
import os, sys, time, types
package = sys.modules["nerv_torch"] = types.ModuleType("nerv_torch")
package.__path__ = [sys.argv[1]]
from nerv_torch.io import KaldiWriter
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with KaldiWriter("ark,scp:a.ark,a.scp") as writer:
    writer.write("a", [1.0] * 10000)
    os.kill(os.getpid(), int(sys.argv[3]))
    time.sleep(30)
"""


@pytest.fixture(autouse=True, params=["unnamed", "named"])
def drafts(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    for name, text in OLD.items():
        Path(name).write_text(text)
    return request.param


def folder():
    return {path.name: path.read_text("latin-1") for path in Path().iterdir()}


def test_replaces_both_and_keeps_permissions_and_handlers():
    Path("a.ark").chmod(0o640)
    before = signal.getsignal(signal.SIGTERM)
    write_kaldi("ark,scp:a.ark,a.scp", TABLE)
    assert dict(read_kaldi("a.scp"))["a"].tolist() == TABLE["a"].tolist()
    assert (set(folder()), Path("a.ark").stat().st_mode & 0o777) == (set(OLD), 0o640)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("script", ["a.ark", "./a.ark", "link", "{}/a.ark"])
def test_one_file_cannot_be_archive_and_script(tmp_path, script):
    Path("link").symlink_to("a.ark")
    with pytest.raises(ValueError, match="a file of its own"):
        write_kaldi(f"ark,scp:a.ark,{script.format(tmp_path)}", TABLE)
    assert Path("a.ark").read_text() == OLD["a.ark"]


@pytest.mark.parametrize("script", ["absent/a.scp", ".", "/dev/full", "| cat > /dev/null; exit 1"])
def test_a_script_that_cannot_be_written_keeps_the_old_archive(script):
    with pytest.raises(OSError, match=r"absent/a\.scp|directory|No space|status 1"):
        write_kaldi(f"ark,scp:a.ark,{script}", TABLE)
    assert folder() == OLD


@pytest.mark.parametrize("archive", ["a.ark", "new.ark"])
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_at_the_second_file_undoes_the_first(monkeypatch, call, archive):
    real, calls = getattr(os, call), []

    def second_fails(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise OSError(28, "No space left on device")
        real(*arguments)

    monkeypatch.setattr(os, call, second_fails)
    with pytest.raises(OSError, match=r"No space.*/?a\.scp"):
        write_kaldi(f"ark,scp:{archive},a.scp", TABLE)
    assert folder() == OLD


def test_other_files_do_not_wait_for_an_open_writer():
    with KaldiWriter("ark:a.ark"):
        write_kaldi("ark:b.ark", TABLE)
        assert Path("b.ark").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_killed_writer_leaves_no_draft(drafts, number):
    if (unnamed := atomic._open_unnamed(Path())) is not None:
        unnamed.close()
    elif number == signal.SIGKILL:
        pytest.skip("nothing can remove a named draft after SIGKILL")
    package = Path(atomic.__file__).parents[1]
    script = f"import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n{KILLED}"  # even under nohup
    status = subprocess.run([sys.executable, "-c", script, package, drafts, str(int(number))], check=False).returncode
    assert status in (-number, 128 + number)
    assert folder() == OLD


def test_a_file_that_the_shell_opened_is_appended_to():
    with open("a.ark", "ab") as shell, create_file(f"/dev/fd/{shell.fileno()}") as file:
        file.write(b" and new")
    assert folder()["a.ark"] == "old archive and new"
