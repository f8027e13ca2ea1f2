"""A `logging` handler that forwards records to a ROS logger."""

import logging
import time
from typing import Any

from misfit_ros.redaction import redact_urls

THROTTLE_PERIOD_S = 10.0


class RosLogHandler(logging.Handler):
    """Forwards log records to ROS, and throttles identical warnings and errors to one per THROTTLE_PERIOD_S."""

    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger
        self._last_logged_s: dict[str, float] = {}

    def format(self, record: logging.LogRecord) -> str:
        return redact_urls(super().format(record))

    def emit(self, record: logging.LogRecord) -> None:
        # rclpy binds one severity to each call site, so each severity needs its own call.
        if record.levelno < logging.WARNING:
            self._logger.info(self.format(record))
        elif self._is_throttled(record):
            return
        elif record.levelno == logging.WARNING:
            self._logger.warning(self.format(record))
        else:
            self._logger.error(self.format(record))

    def _is_throttled(self, record: logging.LogRecord) -> bool:
        now_s, text = time.monotonic(), record.getMessage()
        self._last_logged_s = {
            message: logged_s
            for message, logged_s in self._last_logged_s.items()
            if now_s - logged_s < THROTTLE_PERIOD_S
        }
        is_throttled = text in self._last_logged_s
        self._last_logged_s.setdefault(text, now_s)
        return is_throttled
