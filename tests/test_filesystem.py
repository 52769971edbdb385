import errno
import stat
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relscene import filesystem
from relscene.errors import UsageError
from relscene.filesystem import (
    OutputExistsError,
    OutputLockedError,
    get_cache_directory,
    lock_output,
    remove_temporary_files,
    write_atomically,
)


def write_text(path, text, **options):
    with write_atomically(path, **options) as temporary_path:
        temporary_path.write_text(text)


def test_cache_directory_follows_environment_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "user_cache_path", lambda name: tmp_path / name)
    for value, parent_name in ((str(tmp_path / "custom"), "custom"), ("", "relscene")):
        monkeypatch.setenv("RELSCENE_CACHE", value)
        assert get_cache_directory("exports") == tmp_path / parent_name / "exports"
        assert (tmp_path / parent_name / "exports").is_dir()


def test_file_appears_only_when_complete(tmp_path):
    path = tmp_path / "new" / "graphs.jsonl.gz"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("complete")
        assert temporary_path.name == path.name
        assert not path.exists()
    assert path.read_text() == "complete"


def test_existing_file_is_rejected_on_entry_and_at_rename(tmp_path):
    path = tmp_path / "a.txt"

    def write_concurrently():
        with write_atomically(path, overwrite=False) as temporary_path:
            temporary_path.write_text("slow")
            write_text(path, "fast", overwrite=False)

    with pytest.raises(OutputExistsError, match=r"a\.txt exists.*--overwrite"):
        write_concurrently()
    with pytest.raises(OutputExistsError):
        write_text(path, "late", overwrite=False)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "fast"}


def test_directory_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="is a directory"):
        write_text(tmp_path, "text")


def test_overwrite_keeps_mode_and_symlink(tmp_path):
    (path := tmp_path / "a.txt").touch(0o600)
    (link_path := tmp_path / "link.txt").symlink_to(path)
    write_text(link_path, "new")
    assert link_path.is_symlink()
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_block_that_writes_nothing_keeps_existing_file(tmp_path):
    (path := tmp_path / "a.txt").write_text("old")
    with pytest.raises(FileNotFoundError) as raised, write_atomically(path):
        pass
    assert (raised.value.filename, path.read_text()) == (str(path), "old")


def test_disk_full_error_names_output(tmp_path):
    with pytest.raises(OSError, match=r"a\.txt"), write_atomically(tmp_path / "a.txt"):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_next_write_removes_files_of_killed_process(tmp_path):
    script = (
        "import os, pathlib, sys; from relscene.filesystem import write_atomically\n"
        "with write_atomically(pathlib.Path(sys.argv[1])) as path: path.touch(); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed.txt"], check=False)
    assert list(tmp_path.iterdir())
    with write_atomically(tmp_path / "a.txt") as temporary_path:
        temporary_path.write_text("live")
        remove_temporary_files(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "live"}


def test_output_lock_is_exclusive(tmp_path):
    path = tmp_path / "a.txt"
    with lock_output(path), pytest.raises(OutputLockedError, match=r"a\.txt"), lock_output(path):
        pass
    assert not list(tmp_path.iterdir())


@settings(max_examples=20)
@given(writes=st.lists(st.tuples(st.binary(max_size=8), st.booleans()), max_size=3))
def test_file_holds_last_completed_write(tmp_path_factory, writes):
    path, expected = tmp_path_factory.mktemp("writes") / "a.bin", {}
    for content, is_interrupted in writes:
        try:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
                if is_interrupted:
                    raise KeyboardInterrupt
            expected = {path: content}
        except KeyboardInterrupt:
            pass
        assert {file: file.read_bytes() for file in path.parent.iterdir()} == expected
