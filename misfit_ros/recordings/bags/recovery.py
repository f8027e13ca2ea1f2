"""Sequential scanners for MCAP and ROS 1 files whose index, which rosbags requires, is missing or corrupt.

Power loss during recording leaves such files. Each scanner yields every complete message, including those in the
unfinished last chunk, and reports what it could not read. `known_topics` holds the topics from the index, if that is
readable, because the record that declares a topic may be corrupt.
"""

import bz2
import io
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import lz4.frame
from rosbags.typesys.msg import normalize_msgtype

from misfit_ros.imaging.codecs import zstd
from misfit_ros.imaging.limits import MAX_IMAGE_BYTES
from misfit_ros.recordings.bags.messages import BagMessage, BagTopic

MCAP_MAGIC = b"\x89MCAP0\r\n"
ROS1_MAGIC = b"#ROSBAG V2.0\n"
LossReporter = Callable[[str], None]
"""Callback for lost data. It receives a description that is worded to follow the file's path."""

_DECOMPRESSORS: dict[str, Any] = {
    "zstd": zstd.ZstdDecompressor,
    "lz4": lz4.frame.LZ4FrameDecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_CORRUPTION_ERRORS = (EOFError, ValueError, KeyError, OSError, RuntimeError, struct.error, zstd.ZstdError)
_SCHEMA, _CHANNEL, _MESSAGE, _CHUNK, _DATA_END = 3, 4, 5, 6, 15
_ROS1_MESSAGE, _ROS1_CHUNK, _ROS1_CHUNK_INFO, _ROS1_CONNECTION = b"\x02", b"\x05", b"\x06", b"\x07"


def scan_mcap(file: BinaryIO, report_loss: LossReporter, known_topics: dict[int, BagTopic]) -> Iterator[BagMessage]:
    """Yield every recoverable message of an MCAP file in file order, without using its index.

    `known_topics` is keyed by channel ID. Corrupt chunks are skipped, and they and any truncation are passed to
    `report_loss`.
    """
    schema_types: dict[int, str] = {}
    topics = dict(known_topics)

    def parse_record(opcode: int, body: BinaryIO) -> Iterator[BagMessage]:
        if opcode == _SCHEMA:
            (record_id,) = _read_struct(body, "<H")
            schema_types[record_id] = normalize_msgtype(_read_length_prefixed(body).decode())
        elif opcode == _CHANNEL:
            record_id, schema_id = _read_struct(body, "<HH")
            topics[record_id] = BagTopic(
                _read_length_prefixed(body).decode(),
                schema_types.get(schema_id, ""),
                _read_length_prefixed(body).decode(),
            )
        elif opcode == _MESSAGE:
            record_id, _, arrival_ns, _ = _read_struct(body, "<HIQQ")
            if record_id in topics:
                yield BagMessage(topics[record_id], arrival_ns, body.read())

    def parse_chunk(body: BinaryIO, is_complete: bool) -> Iterator[BagMessage]:
        *_, checksum = _read_struct(body, "<QQQI")
        compression, _ = _read_length_prefixed(body).decode(), _read_struct(body, "<Q")
        content = _decompress_chunk(compression, body.read())
        if is_complete and checksum and zlib.crc32(content) != checksum:
            raise ValueError("MCAP chunk CRC-32 mismatch")
        records = io.BytesIO(content)
        while records.tell() < len(content):
            opcode, length = _read_struct(records, "<BQ")
            yield from parse_record(opcode, io.BytesIO(_read_exactly(records, length)))

    record_offset = file.seek(len(MCAP_MAGIC))
    with suppress(*_CORRUPTION_ERRORS):
        while True:
            record_offset = file.tell()
            opcode, length = _read_struct(file, "<BQ")
            if opcode == _DATA_END:
                return
            if opcode == 0:  # zero-filled space that the file system preallocated
                break
            if opcode != _CHUNK:
                yield from parse_record(opcode, io.BytesIO(_read_exactly(file, length)))
                continue
            body = _read_up_to(file, length)
            try:
                yield from parse_chunk(io.BytesIO(body), is_complete=len(body) == length)
            except _CORRUPTION_ERRORS:
                if len(body) < length:
                    break
                report_loss(_describe_corrupt_chunk(record_offset))
    report_loss(_describe_truncation(record_offset))


def scan_ros1(file: BinaryIO, report_loss: LossReporter, known_topics: dict[int, BagTopic]) -> Iterator[BagMessage]:
    """Yield every recoverable message of a ROS 1 bag in file order, without using its index.

    `known_topics` is keyed by connection ID. Corrupt chunks are skipped, and they and any truncation are passed to
    `report_loss`.
    """
    topics = {struct.pack("<I", connection_id): topic for connection_id, topic in known_topics.items()}

    def parse_record(header: dict[str, bytes], data: bytes) -> Iterator[BagMessage]:
        if header["op"] == _ROS1_CONNECTION:
            message_type = normalize_msgtype(_parse_header_fields(data)["type"].decode())
            topics[header["conn"]] = BagTopic(header["topic"].decode(), message_type, "ros1")
        elif header["op"] == _ROS1_MESSAGE and header["conn"] in topics:
            seconds, nanoseconds = struct.unpack("<II", header["time"])
            yield BagMessage(topics[header["conn"]], seconds * 10**9 + nanoseconds, data)

    record_offset = file.seek(len(ROS1_MAGIC))
    with suppress(*_CORRUPTION_ERRORS):
        while True:
            record_offset = file.tell()
            header, (length,) = _parse_header_fields(_read_length_prefixed(file)), _read_struct(file, "<I")
            if header["op"] == _ROS1_CHUNK_INFO:
                return
            if header["op"] != _ROS1_CHUNK:
                yield from parse_record(header, _read_exactly(file, length))
                continue
            # A chunk's length is 0 until the recorder has finished it.
            body = _read_up_to(file, length or MAX_IMAGE_BYTES)
            try:
                content = _decompress_chunk(header["compression"].decode(), body)
                records = io.BytesIO(content)
                while records.tell() < len(content):
                    yield from parse_record(
                        _parse_header_fields(_read_length_prefixed(records)), _read_length_prefixed(records)
                    )
            except _CORRUPTION_ERRORS:
                if len(body) != length:
                    break
                report_loss(_describe_corrupt_chunk(record_offset))
    report_loss(_describe_truncation(record_offset))


def _describe_corrupt_chunk(byte_offset: int) -> str:
    return f"has a damaged chunk at byte {byte_offset}, whose messages are lost"


def _describe_truncation(byte_offset: int) -> str:
    return f"is cut off or damaged after byte {byte_offset}, as by power loss; what was recorded later is lost"


def _decompress_chunk(compression: str, data: bytes) -> bytes:
    """Decompress a chunk of up to MAX_IMAGE_BYTES, returning partial output if `data` is truncated."""
    return data if compression in ("", "none") else _DECOMPRESSORS[compression]().decompress(data, MAX_IMAGE_BYTES)


def _parse_header_fields(data: bytes) -> dict[str, bytes]:
    """Parse a ROS 1 record header, which is a sequence of length-prefixed `name=value` fields."""
    stream, fields = io.BytesIO(data), {}
    while stream.tell() < len(data):
        name, _, value = _read_length_prefixed(stream).partition(b"=")
        fields[name.decode()] = value
    return fields


def _read_struct(stream: BinaryIO, struct_format: str) -> tuple[int, ...]:
    return struct.unpack(struct_format, stream.read(struct.calcsize(struct_format)))


def _read_length_prefixed(stream: BinaryIO) -> bytes:
    """Read a byte string that is preceded by its length as a little-endian uint32."""
    return _read_exactly(stream, *_read_struct(stream, "<I"))


def _read_exactly(stream: BinaryIO, length: int) -> bytes:
    """Read `length` bytes, or raise EOFError if fewer are available."""
    data = _read_up_to(stream, length)
    if len(data) < length:
        raise EOFError
    return data


def _read_up_to(stream: BinaryIO, length: int) -> bytes:
    return stream.read(min(length, MAX_IMAGE_BYTES))  # a corrupt length field can be arbitrarily large
