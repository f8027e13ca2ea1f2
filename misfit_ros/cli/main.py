"""Entry point of the `misfit` command.

Subcommand NAME is the function `command` in cli/NAME.py, which defers slow imports until it runs.
"""

import logging
import signal
from collections import deque
from importlib import import_module
from typing import Any

import click

from misfit_ros.errors import MisfitError
from misfit_ros.redaction import redact_urls

COMMAND_NAMES = (
    "demo",
    "node",
    "fuse",
    "review",
    "pack",
    "play",
    "inspect",
    "train",
    "evaluate",
    "benchmark",
    "upgrade",
)


class _LazyCommandGroup(click.Group):
    """Click group that imports subcommands on demand and reports errors with their URLs redacted."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMAND_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"misfit_ros.cli.{cmd_name}").command if cmd_name in COMMAND_NAMES else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MisfitError as error:
            raise click.ClickException(redact_urls(str(error))) from error
        except click.UsageError as error:
            if (message := redact_urls(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(message, error.ctx) from None


class _ConsoleLogHandler(logging.Handler):
    """Log handler that writes to stderr above any progress bar.

    Repeats of recent warnings are suppressed, because some commands read a recording twice. A record with the
    attribute `is_live` comes from a live stream, which has no progress bar and whose outages must all be reported.
    """

    def __init__(self) -> None:
        super().__init__()
        self._recent_warnings: deque[str] = deque(maxlen=50)

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = f"Warning: {self.format(record)}" if is_warning else self.format(record)
        if hasattr(record, "is_live"):
            click.echo(text, err=True)
            return
        from tqdm import tqdm

        if is_warning:
            if text in self._recent_warnings:
                return
            self._recent_warnings.append(text)
        with tqdm.external_write_mode():
            click.echo(text, err=True)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="misfit_ros")
def main() -> None:
    """Fuse a visible and a thermal camera, with no calibration."""
    log = logging.getLogger("misfit_ros")
    log.handlers = [_ConsoleLogHandler()]
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind as for Ctrl-C, which deletes partial outputs
