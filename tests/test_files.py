"""Output files appear whole or not at all, and never replace an input."""

import os
import subprocess
import sys

import pytest

from fleetfit.errors import InputError
from fleetfit.files import check_output_path, replacing


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as handle:
        handle.write(b"new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_replacing_keeps_links_and_permissions(tmp_path):
    path, link = tmp_path / "out.csv", tmp_path / "link.csv"
    path.touch(mode=0o600)
    link.symlink_to(path)
    with replacing(link) as handle:
        handle.write(b"new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "new", 0o600)


def test_a_pipe_is_written_in_place(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with replacing(pipe) as handle:
            handle.write(b"new")
        assert reader.read() == b"new"


def test_redirected_standard_output_keeps_what_it_had(tmp_path):
    script = "from fleetfit.files import *\nprint('a')\nwith replacing('/dev/stdout') as out: out.write(b'b')"
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "a\nb"


def test_output_paths_are_checked(tmp_path):
    source, link = tmp_path / "in.csv", tmp_path / "link.csv"
    source.touch()
    link.symlink_to(source)
    check_output_path(tmp_path / "out.csv", [source, None])
    for path, message in [(link, "also an input"), (tmp_path, "a folder"), (tmp_path / "a/b", "no folder")]:
        with pytest.raises(InputError, match=message):
            check_output_path(path, [source])


def test_no_file_of_a_trace_is_replaced(tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    first, second = folder / "a.csv", tmp_path / "b.csv"
    first.touch()
    second.touch()
    with pytest.raises(InputError, match="also an input"):
        check_output_path(second, [f"{first}\n{second}"])
    for path in (first, folder / "new.csv"):
        with pytest.raises(InputError, match="are an input"):
            check_output_path(path, [folder])
