"""The config file. config/reconciler.toml documents every key."""

import difflib
import ipaddress
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from reconciler.base.errors import ReconcilerError, UnreadableError, reason
from reconciler.base.files import MIB, parse_toml, read_edited
from reconciler.core import ids

_WILDCARDS = re.compile(r"[*?]|\[!?\]?[^\]]*\]")

DEFAULT_PATH = "/etc/gpu-cgroup-reconciler/reconciler.toml"
MAX_ITEMS = 4096
Many = Field(max_length=MAX_ITEMS)


def _absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise ValueError("must be an absolute path")
    return os.path.normpath("/" + path.lstrip("/"))


def _normalized(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Path = Annotated[str, AfterValidator(_absolute)]
Word = BeforeValidator(_normalized)
Flag = Annotated[bool, Word]
Seconds = Annotated[float, BeforeValidator(_not_a_boolean), Field(gt=0, le=86400)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)


class Paths(_Table):
    root: Path = "/"
    proc: Path = "/proc"
    cgroup: Path = "/sys/fs/cgroup"
    dev: Path = "/dev"
    driver_root: Path = "/run/nvidia/driver"
    checkpoint: Path = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    pod_logs: Path = "/var/log/pods"
    unhealthy_devices: Path = "/etc/nvidia-device-plugin/unhealthyDevices.json"
    toolkit_config: Path = "/etc/nvidia-container-runtime/config.toml"
    docker_socket: Path = "/run/docker.sock"
    dbus_socket: Path = "/run/dbus/system_bus_socket"
    history: Path = "/var/lib/gpu-cgroup-reconciler"
    cdi: Annotated[tuple[Path, ...], Many] = ("/etc/cdi", "/run/cdi")
    bundles: Annotated[tuple[Path, ...], Many] = ()
    nvml_library: Path | None = None
    runc: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_under_root(cls, given: Any) -> Any:
        root = given.get("root") if isinstance(given, dict) else None
        if not isinstance(root, str) or not root.strip().startswith("/"):
            return given
        root = root.strip().rstrip("/")
        defaults = {name: field.default for name, field in cls.model_fields.items() if name != "proc"}
        moved: dict[str, object] = {k: root + v for k, v in defaults.items() if isinstance(v, str)}
        return moved | {"cdi": [root + path for path in defaults["cdi"]]} | given

    @field_validator("bundles")
    @classmethod
    def _has_id(cls, layouts: tuple[str, ...]) -> tuple[str, ...]:
        if not all("/{id}" in layout for layout in layouts):
            raise ValueError(
                'each path must contain {id} in place of the container id, as in "/run/bundles/{id}"'
            )
        return layouts

    def on_host(self, path: str) -> str:
        return self.root.rstrip("/") + path

    @property
    def dev_directories(self) -> tuple[str, str]:
        return self.dev, f"{self.driver_root}/dev"


class CgroupRule(_Table):
    match: Path
    gpus: Annotated[tuple[str, ...], Many] | None = None

    @field_validator("match")
    @classmethod
    def _below_root(cls, match: str) -> str:
        if match == "/":
            raise ValueError("the root cgroup is never changed; match the cgroups below it instead")
        if match.startswith("/sys/fs/cgroup"):
            raise ValueError('leave out the mount point, as in "/mesos/*"')
        return match

    @field_validator("gpus", mode="before")
    @classmethod
    def _known_forms(cls, gpus: Any) -> Any:
        if not isinstance(gpus, list | tuple):
            gpus = [gpus]
        listed = ids.split(",".join(map(str, gpus[: MAX_ITEMS + 1])))
        for device_id in listed:
            if not ids.is_well_formed(device_id):
                raise ValueError(
                    f'{device_id[:60]!r} is not a UUID, a PCI address, "nvidiaN", an index or "all"'
                )
        return listed

    def matches(self, cgroup: str) -> bool:
        return cgroup.count("/") == self.match.count("/") and self._matches_prefix(cgroup)

    def matches_below(self, cgroup: str) -> bool:
        return cgroup.count("/") < self.match.count("/") and self._matches_prefix(cgroup)

    def _matches_prefix(self, cgroup: str) -> bool:
        return all(map(fnmatchcase, cgroup.split("/"), self.match.split("/")))


class Kubernetes(_Table):
    events: Flag = False
    kubeconfig: Path | None = None
    defer_to_host: Flag = False


class Http(_Table):
    token_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    client_ca_file: Path | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "Http":
        wants_tls = self.cert_file or self.key_file or self.client_ca_file
        if wants_tls and not (self.cert_file and self.key_file):
            raise ValueError("TLS needs both cert_file and key_file")
        return self


class Origin(NamedTuple):
    """Where a config was read from, and what it said before any flag overrode it."""

    path: str | None = None  # as given to --config
    sets_dry_run: bool = False


class Config(_Table):
    dry_run: Flag = False
    prevent: Flag = True
    grant: Annotated[Literal["exact", "major"], Word] = "exact"
    listen: Annotated[str, Word] = "127.0.0.1:19195"
    sweep_interval: Seconds = 60
    exclude: Annotated[tuple[str, ...], Many] = ()
    repair_isolated: Flag = True
    repair_lxc: Flag = False
    observer: Flag = True
    restart_processes: Flag = True
    restart_grace: Seconds = 30
    source_timeout: Seconds = 5
    history_days: Annotated[float, BeforeValidator(_not_a_boolean), Field(gt=0, le=36500)] = 90
    history_megabytes: Annotated[float, BeforeValidator(_not_a_boolean), Field(ge=1, le=100_000)] = 128
    public_status: Annotated[Literal["summary", "full"], Word] = "summary"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Word] = "info"
    log_format: Annotated[Literal["text", "json"], Word] = "text"
    paths: Paths = Paths()
    kubernetes: Kubernetes = Kubernetes()
    http: Http = Http()
    cgroups: Annotated[tuple[CgroupRule, ...], Many] = ()
    _origin: Origin = PrivateAttr(Origin())

    @field_validator("listen")
    @classmethod
    def _is_address(cls, listen: str) -> str:
        _address(listen)
        return listen

    @property
    def address(self) -> tuple[str, int] | None:
        return _address(self.listen)

    @property
    def origin(self) -> Origin:
        return self._origin

    def __eq__(self, other: object) -> bool:
        """Two files with the same settings give equal configs."""
        return isinstance(other, Config) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


_TABLES: dict[str, type[BaseModel]] = {
    "paths": Paths,
    "kubernetes": Kubernetes,
    "http": Http,
    "cgroups": CgroupRule,
}


def _address(listen: str) -> tuple[str, int] | None:
    if not listen:
        return None
    host, colon, port = listen.rpartition(":")
    host = {"": "0.0.0.0", "localhost": "127.0.0.1"}.get(host.strip(), host.strip().strip("[]"))
    try:
        if colon and 0 <= int(port) < 65536:
            return str(ipaddress.ip_address(host)), int(port)
    except ValueError:
        pass
    raise ValueError('must be an IP address and a port, as in "127.0.0.1:19195"')


def load(path: str | None) -> Config:
    """Reads and validates the config. With no path, the default file is used if it exists."""
    name = path or DEFAULT_PATH
    try:
        text = read_edited(name, MIB)
        table = parse_toml(text)
    except (OSError, UnreadableError) as error:
        if path is None and isinstance(error, FileNotFoundError):
            return Config()
        hint = "Check the path given to --config, and that you may read it."
        if isinstance(error, UnreadableError) and os.path.isfile(name):
            hint = 'The config is TOML: text goes in "straight quotes", and true and false are in lower case.'
        raise ReconcilerError(f"{name}: {reason(error)}", hint) from error
    try:
        config = Config.model_validate(table)
    except ValidationError as error:
        problems = [_describe(name, text, dict(problem)) for problem in error.errors(include_url=False)[:10]]
        hint = "Correct the file, then run `reconciler check-config`. docs/configuration.md lists every key."
        raise ReconcilerError("\n".join(problems), hint) from None
    config._origin = Origin(path, config.dry_run)
    return config


def _describe(name: str, text: str, problem: dict[str, Any]) -> str:
    place = problem["loc"]
    keys = [part for part in place if isinstance(part, str)]
    message = (
        problem["msg"]
        .removeprefix("Value error, ")
        .replace("Input should", "should")
        .replace("tuple", "list")
    )
    if problem["type"] == "extra_forbidden":
        table = _TABLES[keys[0]] if len(keys) > 1 else Config
        close = difflib.get_close_matches(keys[-1].strip().lower(), table.model_fields, n=1)
        message = "unknown key"
        if table is not Config and keys[-1] in Config.model_fields:
            message += "; move it above the first [table]"
        elif close:
            message += f"; did you mean {close[0]}?"
    elif problem["type"] == "missing":
        message = "is required"
    elif isinstance(problem["input"], str | int | float) and keys[:1] != ["http"]:  # it may be a secret
        message += f", not {str(problem['input'])[:60]!r}"
    line = _line_of(text, place)
    return f"{name}{f', line {line}' if line else ''}: {'.'.join(keys)[:80]}: {message}"


def _line_of(text: str, place: tuple[str | int, ...]) -> int | None:
    """The line that sets a key, or else the line of its table.

    tomllib does not report positions, so we search the text.
    """
    end = None
    for depth, part in enumerate(place):
        if isinstance(part, str):
            following = place[depth + 1] if depth + 1 < len(place) else 0
            pattern = re.compile(rf"""^[ \t\[]*["']?{re.escape(part)}["']?[ \t]*[=\].]""", re.MULTILINE)
            matches = list(pattern.finditer(text, end or 0))
            if matches:
                repeat = following if isinstance(following, int) and part == "cgroups" else 0
                end = matches[min(repeat, len(matches) - 1)].end()
    return None if end is None else text.count("\n", 0, end) + 1


class Patterns:
    """Matches names against thousands of shell patterns without compiling them all."""

    def __init__(self, patterns: Iterable[str]) -> None:
        # A name can match only if it holds each of the pattern's runs of plain text.
        self._patterns = [(max(_WILDCARDS.split(pattern), key=len), pattern) for pattern in patterns]

    def first_match(self, names: Sequence[str]) -> str | None:
        joined = "\n".join(names)
        for pattern in [pattern for longest, pattern in self._patterns if longest in joined]:
            has_text = all(text in joined for text in _WILDCARDS.split(pattern))
            if has_text and any(fnmatchcase(name, pattern) for name in names):
                return pattern
        return None


class Settings(NamedTuple):
    """A config with its patterns prepared. That can be slow, so the daemon does it in a thread."""

    config: Config
    excludes: Patterns

    @classmethod
    def of(cls, config: Config) -> "Settings":
        return cls(config, Patterns(config.exclude))
