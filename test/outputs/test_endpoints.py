import pytest

from misfit_ros.errors import SettingsError
from misfit_ros.outputs.endpoints import Endpoint, parse_cot_url, parse_mavlink_url
from misfit_ros.redaction import redact_urls
from misfit_ros.settings import Settings


def test_urls_are_empty_by_default_and_off_disables_the_log():
    alerts = Settings().alerts
    assert parse_cot_url(alerts.cot_url) is parse_mavlink_url(alerts.mavlink_url) is None
    assert Settings().apply_changes({"alerts.log_file": False}).alerts.log_file == "off"  # as ROS parses `off`


def test_url_accepts_case_spaces_and_other_tools_schemes():
    assert parse_cot_url(" UDP+WO://[::1]:6969/ ") == Endpoint("udp", "::1", 6969)
    assert parse_mavlink_url("serial:///dev/ttyTHS1?baud=9600") == Endpoint(
        "serial", "/dev/ttyTHS1", 0, {"baud": "9600"}
    )


@pytest.mark.parametrize(
    ("name", "url", "cause"),
    [
        ("cot_url", "pilot:hunter2@localhost:8087", "scheme"),
        ("cot_url", "tcp://pilot:hunter2@localhost:8087", "no user name or password"),
        ("cot_url", "tcp://pilot:hunter2/x@localhost:8087", "invalid host or port"),
        ("cot_url", "udp://localhost", "a host and a port"),
        ("cot_url", "udp://:6969", "a host and a port"),
        ("cot_url", "tls://localhost:8089?password=hunter2", "certificate"),
        ("cot_url", "tls://localhost:8089?cert=a&password=x&hunter2", "unknown option"),
        ("mavlink_url", "udp:localhost:14550", "a host and a port"),
        ("mavlink_url", "udpin://localhost:14550", "scheme"),
        ("mavlink_url", "udp://localhost:14550?system_id=255", "from 1 to 254"),
        ("mavlink_url", "serial://dev/ttyS0", "absolute path"),
    ],
)
def test_invalid_url_names_the_cause_but_no_password(name, url, cause):
    with pytest.raises(SettingsError, match=f"alerts.{name} .*{cause}") as error:
        Settings().apply_changes({f"alerts.{name}": url})
    assert "hunter2" not in str(error.value)
    assert redact_urls(str(error.value)) == str(error.value)  # the usage text stays readable in a log


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("open 'rtsp://pilot:p@ss@camera:554/live': refused", "open 'rtsp://***@camera:554/***': refused"),
        ("rtsp://pilot:12/3#4@camera/live", "rtsp://***"),
        (
            "rtsp://pilot:two words@[::1]:554 and udp://localhost:6969.",
            "rtsp://***@[::1]:554 and udp://localhost:6969.",
        ),
        ("rtmp://server/app/key", "rtmp://server/***"),
        ("tls://server:8089?password=p@ss", "tls://***"),
    ],
)
def test_redaction_masks_credentials(text, expected):
    assert redact_urls(text) == expected
