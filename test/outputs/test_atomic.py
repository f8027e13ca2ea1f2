import pytest

from misfit_ros.errors import OutputError
from misfit_ros.outputs.atomic import write_atomically


def read_tree(directory):
    """Map each relative path under `directory` to its text, or to False for a subdirectory."""
    return {str(path.relative_to(directory)): path.is_file() and path.read_text() for path in directory.rglob("*")}


def test_output_appears_only_after_block_succeeds(tmp_path):
    with write_atomically(tmp_path / "new/a.txt") as temporary_path:
        temporary_path.write_text("complete")
        assert not (tmp_path / "new/a.txt").exists()
    assert read_tree(tmp_path) == {"new": False, "new/a.txt": "complete"}


def test_failure_preserves_existing_output(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "a.txt", overwrite=True) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == {"a.txt": "old"}


def test_file_created_during_write_is_not_replaced_without_overwrite(tmp_path):
    with pytest.raises(OutputError, match="already exists"), write_atomically(tmp_path / "a.txt") as temporary_path:
        temporary_path.write_text("new")
        (tmp_path / "a.txt").write_text("concurrent")
    assert read_tree(tmp_path) == {"a.txt": "concurrent"}


@pytest.mark.parametrize("name", ["flight", "flight/a.db3", "link", "flight/../flight"])
def test_output_that_would_replace_input_is_rejected(tmp_path, name):
    (tmp_path / "flight").mkdir()
    (tmp_path / "flight/a.db3").write_text("recorded")
    (tmp_path / "link").symlink_to("flight")
    with (
        pytest.raises(OutputError, match="in use"),
        write_atomically(tmp_path / name, True, inputs=[tmp_path / "flight/a.db3"]),
    ):
        pytest.fail("the block ran")


def test_directory_overwrite_keeps_unrelated_files_in_backup(tmp_path, caplog):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/1.png").write_text("old")
    (tmp_path / "out/notes.txt").write_text("user notes")
    with write_atomically(tmp_path / "out", overwrite=True) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / "1.png").write_text("new")
    assert {name: text for name, text in read_tree(tmp_path).items() if text} == {
        "out/1.png": "new",
        "out.previous-1/notes.txt": "user notes",
    }
    assert "out.previous-1" in caplog.text
