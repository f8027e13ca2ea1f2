"""The on-board alert log: an append-only JSON Lines file that a background thread writes, syncs and compacts."""

import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from typing import BinaryIO

from misfit_ros.errors import MisfitError, OutputError
from misfit_ros.outputs.alert_records import (
    MAX_LINE_BYTES,
    SIGNATURE,
    AlertRecord,
    CoverageRecord,
    FootprintRecord,
    Record,
    SessionRecord,
    encode_record,
    has_signature,
    iter_records,
)
from misfit_ros.outputs.atomic import write_atomically

log = logging.getLogger(__name__)
MAX_LOG_BYTES = 64 * 10**6
COMPACTION_FRACTION, MIN_COMPACTION_STEP_BYTES = 0.7, 500_000
"""Compaction to half of the maximum size starts at this fraction of it, and reads 4 times as fast as the log grows."""
WRITE_PERIOD_S, RETRY_PERIOD_S, COMPACTION_RETRY_PERIOD_S = 0.5, 1.0, 60.0
"""Updates are synced every WRITE_PERIOD_S. A raised or retracted alert is synced at once."""
MAX_PENDING_RECORDS = 5000
"""Beyond this many unwritten records, a new one replaces the one that it supersedes, and has no crop."""
MAX_BATCH_RECORDS = 500
STALL_TIMEOUT_S = 10.0
CLOSE_TIMEOUT_S = 3.0


class AlertLog:
    """Appends one session's records to `path`. `append` never waits for the disk.

    Records that cannot be written stay in memory and are retried. The file is opened and locked for each batch, so
    several nodes can share it, and it is created again if it is deleted. `poll_records` is called on the writer thread
    before each batch, with whether that is the last one, and returns more records to append.
    """

    def __init__(
        self,
        path: Path,
        session: SessionRecord,
        poll_records: Callable[[bool], Iterable[Record]] = lambda is_final: (),
        max_bytes: int = MAX_LOG_BYTES,
    ) -> None:
        self.path, self.written_count = path, 0
        self._session, self._poll_records, self._max_bytes = session, poll_records, max_bytes
        self._pending: dict[Hashable, Record] = {}
        self._sequence, self._lock, self._wake_event = count(), threading.Lock(), threading.Event()
        self._is_closing = self._has_session_record = False
        self._write_error = self._compaction_error = ""
        self._compactor: _Compactor | None = None
        self._compaction_bytes, self._next_compaction_s = COMPACTION_FRACTION * max_bytes, 0.0
        self._progress_s = time.monotonic()
        self._thread = threading.Thread(target=self._run_writer, name="alert log", daemon=True)
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    @property
    def error(self) -> str:
        """The reason why the log is not being written or compacted; empty if there is none."""
        if time.monotonic() - self._progress_s > STALL_TIMEOUT_S:
            return f"a write to the alert log {self.path} has not finished after {STALL_TIMEOUT_S:g} s"
        return self._write_error or self._compaction_error

    def append(self, record: Record) -> None:
        with self._lock:
            key: Hashable = next(self._sequence)
            if len(self._pending) >= MAX_PENDING_RECORDS or isinstance(record, CoverageRecord):
                key, record = _get_supersession_key(record), _remove_crop(record)
                self._pending.pop(key, None)
            self._pending[key] = record
        if isinstance(record, AlertRecord) and record.kind != "updated" and not self._write_error:
            self._wake_event.set()

    def close(self) -> None:
        """Write the remaining records, waiting for at most CLOSE_TIMEOUT_S."""
        self._is_closing = True
        self._wake_event.set()
        self._thread.join(CLOSE_TIMEOUT_S)
        if self._pending:
            log.error("%d records were not written to the alert log %s", len(self._pending), self.path)

    def _run_writer(self) -> None:
        is_final = False
        while not is_final:
            self._wake_event.clear()
            is_final = self._is_closing
            try:
                for record in self._poll_records(is_final):
                    self.append(record)
            except Exception:
                log.exception("could not record the search coverage in the alert log")
            try:
                while self._write_batch() == MAX_BATCH_RECORDS:
                    self._progress_s = time.monotonic()
                self._write_error = ""
            except (OSError, MisfitError, ValueError) as error:
                self._write_error = f"cannot write the alert log {self.path}: {getattr(error, 'strerror', '') or error}"
            self._progress_s = time.monotonic()
            if not self._is_closing:
                self._wake_event.wait(RETRY_PERIOD_S if self._write_error else WRITE_PERIOD_S)
        self._close_compactor()

    def _write_batch(self) -> int:
        """Append and sync the oldest pending records, compact the file if that is due, and return their number."""
        with self._lock:
            batch = list(islice(self._pending.items(), MAX_BATCH_RECORDS))
        if not batch and self._has_session_record:
            return 0
        with _open_locked(self.path) as file:
            size = os.fstat(file.fileno()).st_size
            data = b"".join(encode_record(record) for _, record in batch)
            if not (self._has_session_record and os.pread(file.fileno(), len(SIGNATURE), 0) == SIGNATURE):
                _check_appendable(self.path, size)
                data = encode_record(self._session) * (not size or not self._has_session_record) + data
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                data = b"\n" + data
            _append_durably(file, data, size)
            if not size:
                _sync_directory(self.path)
            self._has_session_record = True
            with self._lock:
                for key, record in batch:
                    if self._pending.get(key) is record:
                        del self._pending[key]
            self.written_count += len(batch)
            if size + len(data) > self._compaction_bytes and time.monotonic() >= self._next_compaction_s:
                self._advance_compaction(max(4 * len(data), MIN_COMPACTION_STEP_BYTES))
        return len(batch)

    def _advance_compaction(self, step_bytes: int) -> None:
        """Read `step_bytes` more of the locked file, and at its end replace it atomically by its essential records.

        Steps keep the delay of new alerts short. After a failure, records are still appended.
        """
        try:
            if not (self._compactor and os.path.samestat(os.fstat(self._compactor.file.fileno()), self.path.stat())):
                self._close_compactor()
                self._compactor = _Compactor(self.path.open("rb"))
            if not self._compactor.read_records(step_bytes):
                return
            lines = _encode_within_limit(self._compactor.latest, self._max_bytes // 2)
            self._close_compactor()
            with write_atomically(self.path, overwrite=True) as temporary_path:
                temporary_path.write_bytes(b"".join(lines))
                shutil.copymode(self.path, temporary_path)
            _sync_directory(self.path)
        except (OSError, MisfitError) as error:
            self._close_compactor()
            self._compaction_error = f"cannot compact the alert log: {error}"
            self._next_compaction_s = time.monotonic() + COMPACTION_RETRY_PERIOD_S
            return
        self._compaction_error = ""
        self._compaction_bytes = max(COMPACTION_FRACTION * self._max_bytes, 1.5 * sum(map(len, lines)))

    def _close_compactor(self) -> None:
        if self._compactor:
            self._compactor.file.close()
        self._compactor = None


@dataclass
class _Compactor:
    """The records that nothing supersedes in the part of `file` that has been read, in their order."""

    file: BinaryIO
    latest: dict[Hashable, Record] = field(default_factory=dict)

    def read_records(self, step_bytes: int) -> bool:
        """Read about `step_bytes` more of `file`, and return whether its end was reached."""
        end_offset = self.file.tell() + step_bytes
        for record in filter(None, iter_records(self.file)):
            offset = self.file.tell()
            key = offset if isinstance(record, FootprintRecord) else _get_supersession_key(record)
            self.latest.pop(key, None)
            self.latest[key] = record
            if offset >= end_offset:
                return False
        return True


def _encode_within_limit(latest: dict[Hashable, Record], max_bytes: int) -> list[bytes]:
    """Encode the records in `latest`, and reduce them to `max_bytes` if that is possible.

    First the oldest footprints are dropped until they take a quarter of it, and then the crops, starting with those of
    visible-only and low-scoring tracks. No track's latest position is ever dropped.
    """
    lines = {key: encode_record(record) for key, record in latest.items()}
    excess_bytes = sum(map(len, lines.values())) - max_bytes
    footprint_keys = [key for key, record in latest.items() if isinstance(record, FootprintRecord)]
    footprint_bytes = sum(len(lines[key]) for key in footprint_keys)
    for key in footprint_keys:
        if excess_bytes > 0 and footprint_bytes > max_bytes / 4:
            line_bytes = len(lines.pop(key))
            excess_bytes, footprint_bytes = excess_bytes - line_bytes, footprint_bytes - line_bytes
    alerts = [(key, record) for key, record in latest.items() if isinstance(record, AlertRecord) and record.crop_jpeg]
    for key, alert in sorted(alerts, key=lambda item: (item[1].sensor != "visible", item[1].score)):
        if excess_bytes > 0:
            lines[key], excess_bytes = encode_record(_remove_crop(alert)), excess_bytes - len(alert.crop_jpeg)
    return list(lines.values())


def _get_supersession_key(record: Record) -> Hashable:
    """Return a key that is equal for two records if the later one makes the earlier one redundant."""
    if isinstance(record, AlertRecord):
        has_fields = tuple(map(bool, (record.position, record.bearing, record.crop_jpeg)))
        return record.session, record.track_id, record.target_id, record.kind, has_fields
    return record.session, type(record).__name__


def _remove_crop(record: Record) -> Record:
    return replace(record, crop_jpeg="") if isinstance(record, AlertRecord) else record


@contextmanager
def _open_locked(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for unbuffered appending, with an exclusive lock on the file that currently has that name."""
    if path.exists() and not path.is_file():
        raise OutputError("it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # another node may have compacted it
                yield file
                return


def _check_appendable(path: Path, size: int) -> None:
    """Raise OutputError unless `path` is an alert log, or what a power cut left of a log's first line."""
    if size and not has_signature(path):
        with path.open("rb") as file:
            if size > MAX_LINE_BYTES or not SIGNATURE.startswith(file.read().strip(b"\0\n")):
                raise OutputError("the file has other content; set alerts.log_file to another path")


def _append_durably(file: BinaryIO, data: bytes, size: int) -> None:
    """Write and sync `data`. After a failure, truncate `file` to its former `size`, so that a retry repeats nothing."""
    try:
        while data:
            data = data[file.write(data) :]
        os.fsync(file.fileno())
    except OSError:
        with suppress(OSError):
            file.truncate(size)
        raise


def _sync_directory(path: Path) -> None:
    """Sync the directory entry of the file `path`, so that its name survives a power cut."""
    descriptor = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
