"""The two ConfigMaps, and the command's own input."""

from __future__ import annotations

import gzip
import logging

import pytest
from typer.testing import CliRunner

from apportion.adapters.cli.main import app
from apportion.adapters.kubernetes.objects import ConfigMap
from apportion.adapters.kubernetes.settings import BadSettings, read_settings
from apportion.core.time import MINUTE

QUEUES = "partitions: [{name: default, queues: [{name: root}]}]"


def test_both_config_maps_are_optional():
    settings = read_settings([])
    start = settings.start
    assert (settings.queues, settings.hot_refresh, settings.log_level) == ("", True, logging.INFO)
    assert (start.cluster_id, start.volume_bind_timeout_ns, start.qps, start.gangs) == (
        "mycluster",
        10 * MINUTE,
        1000,
        True,
    )


def test_the_later_config_map_wins_key_by_key():
    defaults = ConfigMap(
        data={"service.policyGroup": "mine", "log.level": "DEBUG", "mine.yaml": "[", "other.yaml": "["}
    )
    configs = ConfigMap(
        data={"log.level": "2", "service.schedulingInterval": "ignored"},
        binary_data={"mine.yaml.gz": gzip.compress(QUEUES.encode()), "blob": b"\xff"},
    )
    settings = read_settings([defaults, configs])
    assert (settings.queues, settings.log_level) == (QUEUES, logging.ERROR)
    assert settings.extra.keys() == {"service.policyGroup", "log.level", "service.schedulingInterval"}


def test_a_running_scheduler_keeps_its_policy_group():
    assert (
        read_settings([ConfigMap(data={"service.policyGroup": "new", "queues.yaml": QUEUES})], "queues").queues
        == QUEUES
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("service.volumeBindTimeout", "10"),
        ("service.disableGangScheduling", "yes"),
        ("service.placeholderRunAsUser", "-1"),
        ("kubernetes.qps", "0"),
        ("log.level", "loud"),
        ("queues.yaml", "partitions: ["),
        ("queues.yaml", QUEUES.replace("default", "other")),
        ("queues.yaml.gz", b"not zipped"),
        ("queues.yaml.gz", gzip.compress(QUEUES.encode())[:-9]),
        ("queues.yaml.gz", gzip.compress(b" " * (32 << 20), compresslevel=1)),
    ],
    ids=range(10),
)
def test_a_bad_value_is_refused_by_its_key(key, value):
    config_map = ConfigMap(binary_data={key: value}) if isinstance(value, bytes) else ConfigMap(data={key: value})
    with pytest.raises(BadSettings, match=key):
        read_settings([config_map])


@pytest.mark.parametrize(
    ("text", "options", "problem"),
    [
        (None, [], "no such file"),
        ("", [], "cannot be used"),
        ("a: [", [], "cannot be used"),
        ("clusters: []", [], "current-context"),
        ("", ["--namespace=../x"], "--namespace"),
    ],
)
def test_the_command_refuses_bad_input_with_one_message(tmp_path, monkeypatch, text, options, problem):
    monkeypatch.setattr("apportion.adapters.cli.kubernetes.log_to_stderr", lambda: None)
    kubeconfig = tmp_path / "config"
    if text is not None:
        kubeconfig.write_text(text)
    result = CliRunner().invoke(app, ["kubernetes", f"--kubeconfig={kubeconfig}", "--port=0", *options])
    assert result.exit_code == 2
    (message,) = result.stderr.splitlines()
    assert problem in message
