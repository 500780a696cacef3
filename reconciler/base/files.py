"""Reads and parses input files, each within a limit."""

import io
import json
import os
import re
import stat
import tomllib
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from reconciler.base.errors import UnreadableError, reason

MIB = 1 << 20
MAX_LINKS = 40  # as in the kernel
MAX_JSON_VALUES = 1_000_000
MAX_JSON_CONTAINERS = 100_000
MAX_TOML_KEY_PARTS = 64

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

# Validation stops at the first bad item, so that a huge list cannot produce a huge list of errors.
Items = Annotated[list[T], Field(fail_fast=True)]

_DEEP_KEY = re.compile(rf"^[^#=\n.]*(?:\.[^#=\n.]*){{{MAX_TOML_KEY_PARTS}}}", re.MULTILINE)


class Document(BaseModel):
    """A JSON file, or a part of one.

    pydantic's string cache is off, because it would fill with the ids of exited containers.
    """

    model_config = ConfigDict(cache_strings=False)


def modified_at(path: str) -> float | None:
    """The Unix time of a file's last change, or None if we cannot tell."""
    try:
        return os.stat(path).st_mtime
    except OSError:
        return None


def followed(path: str, place: Callable[[str], str]) -> str:
    """Follows a link on the host, and returns where we see its target. `place` says that of any path.

    In a pod the kernel would look for an absolute target in the pod's own root.
    """
    with suppress(OSError, ValueError):
        for _ in range(MAX_LINKS):
            path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(place(path))))
    return place(path)


def read_bytes(path: str, limit: int) -> bytes:
    """Raises OSError if the file cannot be opened, so that callers can recognize a missing file."""
    # Without O_NONBLOCK a FIFO in the file's place would hang us.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) and status.st_rdev != os.makedev(1, 3):
            raise UnreadableError("the path is not a regular file")
        chunks, size = [], status.st_size if status.st_size > limit else 0
        while size <= limit and (chunk := os.read(fd, 65536)):
            chunks.append(chunk)
            size += len(chunk)
    finally:
        os.close(fd)
    if size > limit:
        raise UnreadableError(f"the file is larger than the limit of {limit // MIB} MiB")
    return b"".join(chunks)


def read_text(path: str, limit: int) -> str:
    """For a file that the kernel or a program wrote."""
    return read_bytes(path, limit).decode(errors="replace")


def read_edited(path: str, limit: int) -> str:
    """For a file that a person may have saved, in any Unicode encoding and with any line endings."""
    data = read_bytes(path, limit)
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableError(f"line {line} is not valid text; save the file as UTF-8") from error


def parse_json(model: type[M], text: str) -> M:
    # Counting is cheap, and bounds what the parser can allocate. It refuses deep nesting itself.
    if _has_too_many_values(text) and _has_too_many_values(_outside_strings(text)):
        raise UnreadableError(
            f"the JSON has over {MAX_JSON_VALUES} values or {MAX_JSON_CONTAINERS} arrays and objects"
        )
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:120]
        raise UnreadableError(f"{place}: {first['msg']}" if place else first["msg"]) from None


def _has_too_many_values(text: str) -> bool:
    return text.count(",") > MAX_JSON_VALUES or text.count("[") + text.count("{") > MAX_JSON_CONTAINERS


def _outside_strings(text: str) -> str:
    """Removes the strings, because JSON inside a variable or an annotation counts as one value."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    # A key and its value have four quotes at most. Whatever comes after the limit is kept whole.
    return "".join(unescaped.split('"', 4 * MAX_JSON_VALUES)[::2])


def parse_toml(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise UnreadableError(f"a key has more than {MAX_TOML_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UnreadableError("the file is nested too deeply") from None
    except ValueError as error:
        raise UnreadableError(f"{error}{_lookalike(text, str(error))}") from None


def _lookalike(text: str, message: str) -> str:
    """Names the character at a syntax error if it is not ASCII, such as a pasted curly quote."""
    if match := re.search(r"line ([0-9]+), column ([0-9]+)\)$", message):
        character = text.split("\n")[int(match[1]) - 1][int(match[2]) - 1 :][:1]
        if not character.isascii():
            return f": there is a {unicodedata.name(character, 'control character').lower()} there"
    return ""


class WatchedFile(Generic[T]):
    """A file that is parsed again when it changes. If that fails, the last good value is kept."""

    def __init__(self, path: str, load: Callable[[str], T]) -> None:
        """`load` takes the path, and raises OSError or UnreadableError."""
        self.path = path
        self.value: T | None = None
        self.present = False
        self.error = ""
        self._load = load
        self._stamp: object = None

    def refresh(self, *, force: bool = False) -> bool:
        """Returns whether anything changed."""
        before = self.value, self.present, self.error
        try:
            status = os.stat(self.path)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if stamp == self._stamp and not force:
                return False
            self.value = self._load(self.path)
            self._stamp, self.present, self.error = stamp, True, ""
        except (FileNotFoundError, NotADirectoryError):
            self._stamp, self.present, self.error = None, False, ""
        except (OSError, UnreadableError) as error:
            self._stamp = None if isinstance(error, OSError) else stamp
            self.present, self.error = True, f"cannot read {self.path}: {reason(error)}"
        return before != (self.value, self.present, self.error)
