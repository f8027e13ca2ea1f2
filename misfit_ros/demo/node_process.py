"""The fusion node as a subprocess, for the demo, the benchmark and the tests."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from misfit_ros.errors import MisfitError


class NodeProcess:
    """Runs `misfit node` in `namespace` with `settings` as ROS parameters, and captures its output in `log`."""

    def __init__(self, namespace: str, settings: Mapping[str, object], ros_arguments: Sequence[str] = ()) -> None:
        self.namespace = namespace
        self._log_file = tempfile.NamedTemporaryFile("a", suffix=".log")  # noqa: SIM115 (closed in close)
        self._log_directory = tempfile.TemporaryDirectory()  # for ROS's log and the alert log
        command = [sys.executable, "-m", "misfit_ros", "node", "--ros-args", "-r", f"__ns:={namespace}"]
        for name, value in settings.items():
            command += ["-p", f"{name}:={json.dumps(value, ensure_ascii=False)}"]
        self.popen = subprocess.Popen(
            [*command, *ros_arguments],
            stdout=self._log_file,
            stderr=self._log_file,
            env=os.environ | {"ROS_LOG_DIR": self._log_directory.name},
        )

    @property
    def log(self) -> str:
        return Path(self._log_file.name).read_text(errors="replace")

    def check_running(self) -> None:
        """Raise MisfitError with the node's log if the process has exited."""
        if self.popen.poll() is not None:
            raise MisfitError(f"the node exited with status {self.popen.returncode}:\n{self.log.strip()}")

    def read_status_field(self, field: str = "VmRSS") -> int:
        """Read an integer from the process's /proc status file, such as Threads, or VmRSS or VmHWM in KiB."""
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return int(re.findall(rf"^{field}:\s*(\d+)", status, re.MULTILINE)[0])

    def stop(self, signal_number: int = signal.SIGINT) -> int:
        """Send `signal_number`, kill the process if it has not exited after 30 s, and return its exit status."""
        self.popen.send_signal(signal_number)
        try:
            return self.popen.wait(30)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            return self.popen.wait()

    def close(self) -> None:
        self.stop()
        self._log_file.close()
        self._log_directory.cleanup()
