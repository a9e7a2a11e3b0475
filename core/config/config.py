"""A `queues.yaml` that has been read and has passed every check."""

from __future__ import annotations

import hashlib
import re
from typing import Any, Final

from msgspec import Struct

from apportion.core.config.bounds import MAX_BYTES
from apportion.core.config.model import PartitionConfig
from apportion.core.config.partitions import read_partitions
from apportion.core.config.problems import ConfigWarning, Problems
from apportion.core.config.reading import Reading
from apportion.core.config.schema import as_data, read_file
from apportion.core.config.yaml_tree import compose

_OWN_CHECKSUM: Final = re.compile(r"^checksum: [0-9A-Fa-f]{64}", re.MULTILINE)


class Config(Struct, frozen=True, kw_only=True):
    """Queues, quotas and placement rules for a scheduler. Make one with `Config.parse`."""

    partitions: tuple[PartitionConfig, ...]
    text: str
    source: str
    checksum: str
    """The SHA-256 of the text in upper-case hex, leaving out a checksum that the text itself states."""
    warnings: tuple[ConfigWarning, ...]
    document: dict[str, Any]
    """`{"partitions": [...]}` as plain data under the keys of the file, with an explicit root and no defaults."""

    @classmethod
    def parse(cls, text: str | bytes, *, source: str = "<text>") -> Config:
        """Read the text of a `queues.yaml`; bytes are UTF-8. Raises `ConfigError`, which names `source` and a line."""
        reading = Reading(source)
        text = _as_text(text, reading)
        file = read_file(compose(text, reading), reading)
        partitions = read_partitions(file, reading)
        return cls(
            partitions=partitions,
            text=text,
            source=source,
            checksum=hashlib.sha256(_OWN_CHECKSUM.sub("", text).encode()).hexdigest().upper(),
            warnings=reading.warnings(),
            document={"partitions": as_data(file).get("partitions", [])},
        )

    def __hash__(self) -> int:
        return hash(self.checksum)

    def __repr__(self) -> str:
        return f"<Config {self.source} {self.checksum[:12]}>"


def _as_text(given: object, problems: Problems) -> str:
    if not isinstance(given, str | bytes):
        raise problems.error(None, f"a configuration is parsed from text or bytes, not from {type(given).__name__}")
    data = given.encode(errors="surrogatepass") if isinstance(given, str) else given
    if len(data) > MAX_BYTES:
        raise problems.error(None, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise problems.error(line, "this is not UTF-8 text; save the file as UTF-8") from None
