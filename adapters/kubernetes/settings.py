"""The settings in YuniKorn's two ConfigMaps."""

from __future__ import annotations

import gzip
import io
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Final, TypeVar

from msgspec import Struct

from apportion.adapters.kubernetes.objects import ConfigMap
from apportion.adapters.tasks.pod import TRUE_WORDS
from apportion.core.config import Config, ConfigError
from apportion.core.config.bounds import MAX_BYTES
from apportion.core.messages import DEFAULT_PARTITION
from apportion.core.quantities import parse_duration
from apportion.core.time import MINUTE

CONFIG_MAPS: Final = ("yunikorn-defaults", "yunikorn-configs")
"""The later one wins."""

_BOOLEANS: Final = dict.fromkeys(TRUE_WORDS, True) | dict.fromkeys(("0", "f", "F", "false", "False", "FALSE"), False)
_LEVELS: Final = {
    word: level
    for words, level in (
        ("debug -1", logging.DEBUG),
        ("info 0", logging.INFO),
        ("warn warning 1", logging.WARNING),
        ("error 2", logging.ERROR),
        ("dpanic panic fatal 3 4 5", logging.CRITICAL),
    )
    for word in words.split()
}

Value = TypeVar("Value")
Default = TypeVar("Default")


class BadSettings(ValueError):
    """The message names the key and the cause."""


class StartSettings(Struct, frozen=True, kw_only=True):
    """Those that change only with a restart."""

    cluster_id: str
    policy_group: str
    volume_bind_timeout_ns: int
    gangs: bool
    unique_ids: bool
    placeholder_image: str
    run_as_user: int | None
    run_as_group: int | None
    fs_group: int | None
    qps: int
    burst: int


class Settings(Struct, frozen=True, kw_only=True):
    start: StartSettings
    queues: str
    extra: dict[str, str]
    log_level: int
    hot_refresh: bool


def read_settings(config_maps: Iterable[ConfigMap], policy_group: str = "") -> Settings:
    """A running scheduler passes the `policy_group` that it started with."""
    values = _merge(config_maps)

    def read(key: str, parse: Callable[[str], Value | None], expected: str, default: Default) -> Value | Default:
        if not (text := values.get(key, "").strip()):
            return default
        if (value := parse(text)) is None:
            raise BadSettings(f"{key}: {text[:40]!r} is not {expected}")
        return value

    def flag(key: str, default: bool) -> bool:
        return read(key, _BOOLEANS.get, "true or false", default)

    def number(key: str, least: int, default: Default) -> int | Default:
        def parse(text: str) -> int | None:
            return int(text) if re.fullmatch(r"[0-9]{1,18}", text) and int(text) >= least else None

        return read(key, parse, f"a whole number of at least {least}", default)

    start = StartSettings(
        cluster_id=values.get("service.clusterId") or "mycluster",
        policy_group=values.get("service.policyGroup") or "queues",
        volume_bind_timeout_ns=read("service.volumeBindTimeout", parse_duration, "a duration", 10 * MINUTE),
        gangs=not flag("service.disableGangScheduling", False),
        unique_ids=flag("admissionController.filtering.generateUniqueAppId", False),
        placeholder_image=values.get("service.placeholderImage") or "registry.k8s.io/pause:3.7",
        run_as_user=number("service.placeholderRunAsUser", 0, None),
        run_as_group=number("service.placeholderRunAsGroup", 0, None),
        fs_group=number("service.placeholderFsGroup", 0, None),
        qps=number("kubernetes.qps", 1, 1000),
        burst=number("kubernetes.burst", 1, 1000),
    )
    return Settings(
        start=start,
        queues=_queues(values, f"{policy_group or start.policy_group}.yaml"),
        extra={key: value for key, value in values.items() if not key.endswith(".yaml")},
        log_level=read("log.level", lambda text: _LEVELS.get(text.lower()), "a log level", logging.INFO),
        hot_refresh=flag("service.enableConfigHotRefresh", True),
    )


def _merge(config_maps: Iterable[ConfigMap]) -> dict[str, str]:
    values: dict[str, str] = {}
    for config_map in config_maps:
        values |= config_map.data
        for key, data in config_map.binary_data.items():
            if key.endswith(".gz"):
                values[key.removesuffix(".gz")] = _unzip(key, data)
    return values


def _unzip(key: str, data: bytes) -> str:
    try:
        text = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise BadSettings(f"{key}: it unzips to more than {MAX_BYTES >> 20} MiB")
        return text.decode()
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError):
        raise BadSettings(f"{key}: it is cut short, or is not gzipped UTF-8 text") from None


def _queues(values: Mapping[str, str], key: str) -> str:
    if not (text := values.get(key, "")).strip():
        return ""
    try:
        config = Config.parse(text, source=key)
    except ConfigError as error:
        raise BadSettings(str(error)) from None
    if all(partition.name != DEFAULT_PARTITION for partition in config.partitions):
        raise BadSettings(f"{key}: there is no partition {DEFAULT_PARTITION!r}, which is where pods go")
    return text
