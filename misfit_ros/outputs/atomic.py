"""Atomic creation of output files and directories, with protection for inputs and existing files."""

import logging
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from misfit_ros.errors import OutputError

log = logging.getLogger(__name__)


@contextmanager
def write_atomically(path: Path, overwrite: bool = False, *, inputs: Collection[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or directory, and move it to `path` if the block succeeds.

    The temporary path has the same name as `path`, inside a hidden sibling directory. Raises OutputError if `path`
    exists and `overwrite` is false, or if writing it would replace the working directory, any of `inputs`, or anything
    inside an input.
    """
    target = Path(path).resolve()
    try:
        for protected_path in (Path.cwd(), *inputs):
            if protected_path.resolve().is_relative_to(target):
                raise OutputError(
                    f"writing {path} would replace {protected_path}, which is in use; choose another name"
                )
        for protected_path in inputs:
            if target.exists() and target.is_relative_to(protected_path.resolve()):
                raise OutputError(
                    f"{path} is part of the input {protected_path}, which must not be modified; choose another name"
                )
        _check_replaceable(target, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=target.parent) as staging_directory:
            temporary_path = Path(staging_directory, target.name)
            yield temporary_path
            _check_replaceable(target, overwrite)
            _move_to_target(temporary_path, target)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


def _check_replaceable(target: Path, overwrite: bool) -> None:
    """Raise OutputError if `target` is a special file or mount point, or has content and `overwrite` is false."""
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OutputError(f"{target} is not a regular file or directory, so it cannot be replaced")
    if os.path.ismount(target):
        raise OutputError(f"{target} is a mount point, so it cannot be replaced; choose a path inside it")
    if not overwrite and (target.is_file() or (target.is_dir() and any(target.iterdir()))):
        raise OutputError(f"{target} already exists; choose another name or pass --overwrite")


def _move_to_target(temporary_path: Path, target: Path) -> None:
    """Rename `temporary_path` to `target`. An existing directory is first renamed to `NAME.previous-N`."""
    if temporary_path.is_file():
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
    if not target.is_dir():
        if temporary_path.is_dir():
            target.unlink(missing_ok=True)
        temporary_path.replace(target)
        return
    backup_paths = (target.with_name(f"{target.name}.previous-{index}") for index in count(1))
    backup_directory = target.rename(next(path for path in backup_paths if not path.exists()))
    temporary_path.rename(target)
    _remove_superseded_files(backup_directory, target)


def _remove_superseded_files(backup_directory: Path, target: Path) -> None:
    """Delete the files in `backup_directory` that have a replacement in `target`, and any emptied directories.

    Other files may be the user's own, so they are kept and a warning is logged.
    """
    for old_path in sorted([backup_directory, *backup_directory.rglob("*")], reverse=True):
        if old_path.is_dir() and not old_path.is_symlink():
            if not any(old_path.iterdir()):
                old_path.rmdir()
        elif (target / old_path.relative_to(backup_directory)).is_file():
            old_path.unlink()
    if backup_directory.exists():
        log.warning("%s contained files that this run did not write; they are now in %s", target, backup_directory)
