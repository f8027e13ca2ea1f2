"""Read-only access to one storage file of a bag: sqlite3, MCAP or ROS 1."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from rosbags.rosbag1 import Reader as Ros1Reader
from rosbags.rosbag2.storage_mcap import McapReader

from misfit_ros.recordings.bags.messages import BagMessage, BagTopic
from misfit_ros.recordings.bags.recovery import MCAP_MAGIC, ROS1_MAGIC, LossReporter, scan_mcap, scan_ros1

SQLITE_MAGIC = b"SQLite format 3\0"
STORAGE_MAGIC_BYTES = (SQLITE_MAGIC, MCAP_MAGIC, ROS1_MAGIC)
_MAX_CONSECUTIVE_MISSING_ROWS = 20_000
"""Number of consecutive unreadable row IDs after which SQLite recovery stops."""


@dataclass(frozen=True)
class IndexedStorage:
    """An MCAP or ROS 1 file, read through its index by rosbags, or sequentially by `scanner` if that fails."""

    path: Path
    report_loss: LossReporter
    reader_factory: Callable[[Path], Any]
    scanner: Callable[[BinaryIO, LossReporter, dict[int, BagTopic]], Iterator[BagMessage]]

    def count_messages(self) -> Counter[BagTopic]:
        """Count the messages of each topic from the index, or by scanning the file if the index is unreadable."""
        # rosbags can raise any exception type on a corrupt file.
        with suppress(Exception), closing(self._open_reader()) as reader:
            counts: Counter[BagTopic] = Counter()
            for connection in reader.connections:
                counts[_get_connection_topic(connection)] += connection.msgcount
            return counts
        return Counter(message.topic for message in self._scan_messages({}))

    def read_messages(self, topic_names: Collection[str]) -> Iterator[BagMessage]:
        """Yield the messages on `topic_names`.

        If the indexed read fails or returns too few messages, the file is scanned, and as many messages per topic as
        were already yielded are skipped.
        """
        yielded_counts: Counter[str] = Counter()
        topics: dict[int, BagTopic] = {}
        with suppress(Exception), closing(self._open_reader()) as reader:
            topics = {
                connection.id: _get_connection_topic(connection)
                for connection in reader.connections
                if connection.topic in topic_names
            }
            connections = [connection for connection in reader.connections if connection.id in topics]
            for connection, arrival_ns, data in reader.messages(connections) if connections else ():
                yielded_counts[connection.topic] += 1
                yield BagMessage(topics[connection.id], arrival_ns, data)
            if yielded_counts.total() >= sum(connection.msgcount for connection in connections):
                return
        for message in self._scan_messages(topics):
            yielded_counts[message.topic.name] -= 1
            if message.topic.name in topic_names and yielded_counts[message.topic.name] < 0:
                yield message

    def _open_reader(self) -> Any:
        reader = self.reader_factory(self.path)
        reader.open()
        return reader

    def _scan_messages(self, known_topics: dict[int, BagTopic]) -> Iterator[BagMessage]:
        with self.path.open("rb") as file:
            yield from self.scanner(file, self.report_loss, known_topics)


@dataclass(frozen=True)
class SqliteStorage:
    """An sqlite3 file, read with plain SQL because rosbags cannot skip corrupt pages or read a write-ahead log."""

    path: Path
    report_loss: LossReporter
    has_wal: bool = False
    """Whether `path` is a temporary copy with its write-ahead log (WAL), which SQLite may modify."""

    def count_messages(self) -> Counter[BagTopic]:
        """Count the messages of each topic, or only the recoverable ones if the file is corrupt."""
        with closing(self._open_database()) as database:
            if not (topics := self._read_topics(database)):
                return Counter()
            try:
                self._check_file_size(database)
                counts = Counter(dict(database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id")))
            except sqlite3.DatabaseError:
                counts = Counter(row[0] for row in self._recover_rows(database, first_row_id=1))
            return Counter({topic: counts[topic_id] for topic_id, topic in topics.items()})

    def read_messages(self, topic_names: Collection[str]) -> Iterator[BagMessage]:
        """Yield the messages on `topic_names` in timestamp order, or in row order once corruption is detected."""
        with closing(self._open_database()) as database:
            topics = {
                topic_id: topic for topic_id, topic in self._read_topics(database).items() if topic.name in topic_names
            }
            for topic_id, arrival_ns, data in self._read_rows(database, topics) if topics else ():
                if topic_id in topics and isinstance(arrival_ns, int) and isinstance(data, bytes):
                    yield BagMessage(topics[topic_id], arrival_ns, data)

    def _open_database(self) -> sqlite3.Connection:
        uri = self.path.resolve().as_uri() + ("" if self.has_wal else "?immutable=1")
        database = sqlite3.connect(uri, uri=True, check_same_thread=False)
        database.execute("PRAGMA writable_schema = ON")  # accept a file shorter than its header declares
        return database

    def _read_topics(self, database: sqlite3.Connection) -> dict[int, BagTopic]:
        """Read the topics table by topic ID. If it is unreadable, report the loss and return no topics."""
        definitions: dict[str, str] = {}
        with suppress(sqlite3.DatabaseError):  # the table exists from Iron on
            definitions = dict(
                database.execute("SELECT topic_type, encoded_message_definition FROM message_definitions")
            )
        try:
            rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
            return {
                int(topic_id): BagTopic(*map(str, (*columns, definitions.get(columns[1], ""))))
                for topic_id, *columns in rows
            }
        except sqlite3.DatabaseError as error:
            self.report_loss(f"has no readable list of topics ({error}), so its messages are lost")
            return {}

    def _read_rows(self, database: sqlite3.Connection, topic_ids: Collection[int]) -> Iterator[tuple[Any, ...]]:
        """Yield (topic ID, timestamp, data) rows, switching to row-by-row recovery on a database error.

        Recovered rows are not filtered by `topic_ids`.
        """
        last_row_id = 0
        query = (
            f"SELECT id, topic_id, timestamp, data FROM messages WHERE topic_id IN ({','.join('?' * len(topic_ids))})"
        )
        try:
            self._check_file_size(database)
            for row in database.execute(f"{query} ORDER BY timestamp", list(topic_ids)):
                last_row_id = max(last_row_id, row[0])
                yield row[1:]
        except sqlite3.DatabaseError:
            yield from self._recover_rows(database, last_row_id + 1)

    def _check_file_size(self, database: sqlite3.Connection) -> None:
        """Raise sqlite3.DatabaseError if the file is truncated within a page."""
        if self._has_partial_page(database):
            raise sqlite3.DatabaseError

    def _has_partial_page(self, database: sqlite3.Connection) -> bool:
        """Return whether the file ends within a page, which SQLite would silently pad with zeros."""
        return bool(self.path.stat().st_size % database.execute("PRAGMA page_size").fetchone()[0])

    def _recover_rows(self, database: sqlite3.Connection, first_row_id: int) -> Iterator[tuple[Any, ...]]:
        """Yield the readable (topic ID, timestamp, data) rows from `first_row_id` on, and report the loss.

        Rows are queried one at a time, so a corrupt page loses only its own rows. If the file ends within a page, the
        last row is discarded because it may be zero-padded.
        """
        self.report_loss("is cut off or damaged, as by power loss; the messages on its unreadable pages are lost")
        row_id = last_readable_row_id = first_row_id
        pending_rows: list[tuple[Any, ...]] = []
        while row_id < last_readable_row_id + _MAX_CONSECUTIVE_MISSING_ROWS:
            with suppress(sqlite3.DatabaseError):
                query = "SELECT topic_id, timestamp, data FROM messages WHERE id = ?"
                if row := database.execute(query, [row_id]).fetchone():
                    yield from pending_rows
                    last_readable_row_id, pending_rows = row_id, [row]
            row_id += 1
        if not self._has_partial_page(database):
            yield from pending_rows


def open_storage(path: Path, report_loss: LossReporter, has_wal: bool = False) -> IndexedStorage | SqliteStorage | None:
    """Open a storage file by its magic bytes, ignoring its suffix and metadata.yaml.

    If the file is empty or has an unknown format, report the loss and return None.
    """
    magic_bytes = read_magic_bytes(path)
    if magic_bytes.startswith(SQLITE_MAGIC):
        return SqliteStorage(path, report_loss, has_wal)
    if magic_bytes.startswith(MCAP_MAGIC):
        return IndexedStorage(path, report_loss, McapReader, scan_mcap)
    if magic_bytes.startswith(ROS1_MAGIC):
        return IndexedStorage(path, report_loss, Ros1Reader, scan_ros1)
    report_loss(
        "is not sqlite3, MCAP or a ROS 1 bag, and was left out" if magic_bytes else "is empty, as after power loss"
    )
    return None


def read_magic_bytes(path: Path) -> bytes:
    """Read enough leading bytes of a file to identify its storage format."""
    with path.open("rb") as file:
        return file.read(len(SQLITE_MAGIC))


def _get_connection_topic(connection: Any) -> BagTopic:
    serialization = getattr(connection.ext, "serialization_format", "ros1")
    return BagTopic(connection.topic, connection.msgtype, serialization, connection.msgdef.data)
