"""Temporary copies of storage files that cannot be read in place."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from misfit_ros.errors import RecordingError
from misfit_ros.imaging.codecs import ZSTD_MAGIC, zstd
from misfit_ros.recordings.bags.recovery import LossReporter
from misfit_ros.recordings.bags.storage import open_storage, read_magic_bytes


class StagedStorage:
    """A storage file opened for reading, through a temporary copy if it is compressed or has a write-ahead log.

    The copy is deleted when this object is garbage-collected. `storage` is None if the format is unknown.
    """

    def __init__(self, source_path: Path, report_loss: LossReporter) -> None:
        self.source_path = path = source_path
        wal_path = source_path.with_name(f"{source_path.name}-wal")
        has_wal = wal_path.is_file() and wal_path.stat().st_size > 0
        if has_wal or is_zstd_compressed(source_path):
            try:
                temporary_directory = Path(tempfile.mkdtemp(prefix="misfit-"))
                weakref.finalize(self, shutil.rmtree, temporary_directory, ignore_errors=True)
                path = temporary_directory / "storage"
                if has_wal:  # SQLite would create files beside the original and checkpoint the WAL into it
                    shutil.copyfile(source_path, path)
                    shutil.copyfile(wal_path, temporary_directory / "storage-wal")
                else:
                    with path.open("wb") as output_file:
                        output_file.writelines(_decompress_file(source_path, report_loss))
            except OSError as error:
                raise RecordingError(
                    f"cannot copy or decompress {source_path} into {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a writable directory with enough free space"
                ) from error
        self.storage = open_storage(path, report_loss, has_wal)


def is_zstd_compressed(path: Path) -> bool:
    return read_magic_bytes(path).startswith(ZSTD_MAGIC)


def _decompress_file(source_path: Path, report_loss: LossReporter) -> Iterator[bytes]:
    """Yield the decompressed blocks of a zstd file. At truncation or corruption, report the loss and stop."""
    progress_bar = tqdm(
        desc=f"Decompressing {source_path.name}",
        total=source_path.stat().st_size,
        unit="B",
        unit_scale=True,
        delay=1,
        disable=None,
        leave=False,
    )
    with progress_bar, source_path.open("rb") as compressed_file, zstd.ZstdFile(compressed_file) as file:
        try:
            while block := file.read1(1 << 20):
                progress_bar.update(compressed_file.tell() - progress_bar.n)
                yield block
        except (EOFError, zstd.ZstdError):
            report_loss("is cut off or damaged inside its compression; what was recorded later is lost")
