import os
import sys

import pytest

from fxmem._utils.display import Table, write_file
from fxmem.errors import InputError


def test_a_table_keeps_indents_and_leaves_numbers_as_typed():
    text = Table("Title", (), [("parent", "1.50"), ("  007", "10")], "lr").as_text()
    assert text.splitlines() == ["Title", "  parent  1.50", "    007     10"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_writing_goes_through_a_link_and_keeps_the_mode(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    write_file(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "real").read_text(), (tmp_path / "real").stat().st_mode & 0o777) == ("new", 0o600)


def test_a_write_that_stops_halfway_leaves_the_old_file(tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "report").write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write"):
            write_file(tmp_path / "report", bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["report"]
    assert (tmp_path / "report").read_text() == "old"


def test_a_folder_is_not_replaced(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match="folder"):
        write_file(tmp_path / "folder", b"")
    assert os.listdir(tmp_path) == ["folder"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_file(pipe, b"plan")
        assert pipe.is_fifo() and reader.read() == b"plan"
