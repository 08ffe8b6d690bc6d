import os
import pickle

import pytest

from flatout.runtime.files import (
    BadFileError,
    JsonFormat,
    check_outputs,
    spreadsheet_text,
    write_atomically,
)

pytestmark = pytest.mark.quick

FORMAT = JsonFormat("sample", version=2, size_limit=200_000)


def test_a_document_round_trips_through_new_folders(tmp_path):
    path = tmp_path / "new" / "file.json"
    FORMAT.write(path, {"name": "µ"})
    assert FORMAT.read(path) == {"format": "sample", "version": 2, "name": "µ"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_older_file_opens_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "file.json"
    path.write_text('{"format": "sample",\r\n"version": 1}', encoding=encoding)
    assert FORMAT.read(path)["version"] == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b'{"format": "sam', "is damaged"),
        (b"\xff\xfe\xfd", "is damaged"),
        (b"[" * 100_000, "is damaged"),
        (b"[]", "is not a sample file"),
        (b'{"format": "sample", "version": true}', "its version is True"),
        (b'{"format": "sample", "version": 3}', "has version 3"),
        (b" " * 200_001, "larger than the limit"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, cause):
    path = tmp_path / "file.json"
    path.write_bytes(content)
    with pytest.raises(BadFileError, match=f"file.json: .*{cause}") as caught:
        FORMAT.read(path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "file"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(BadFileError, match="No space left"):
        write_atomically(path, "new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o775])
def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path, mode):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    write_atomically(link, "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", mode)


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_an_input_is_known_by_any_name(tmp_path, make_link):
    path, link = tmp_path / "file.json", tmp_path / "link"
    FORMAT.write(path, {})
    make_link(path, link)
    with pytest.raises(BadFileError, match="link: is one of the inputs"):
        check_outputs([(link, FORMAT.read)], inputs=[path], force=False)


def test_an_empty_file_may_be_replaced_but_not_a_read_only_one(tmp_path):
    path = tmp_path / "file.json"
    path.touch()
    check_outputs([(path, FORMAT.read)], inputs=[], force=False)
    FORMAT.write(path, {})
    path.chmod(0o444)
    with pytest.raises(BadFileError, match="is read-only"):
        check_outputs([(path, FORMAT.read)], inputs=[], force=False)


def test_formulas_become_text():
    cells = ["=1+1", " @SUM(A1)", "-2", "+2", "\tx", "a=b"]
    expected = ["'=1+1", "' @SUM(A1)", "'-2", "'+2", "'\tx", "a=b"]
    assert [spreadsheet_text(cell) for cell in cells] == expected
