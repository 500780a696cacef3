"""Reads a kubeconfig file: the cluster and the user of its current context."""

import base64
import json
from contextlib import suppress
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, ConfigDict, Field

from reconciler.base.errors import UnreadableError
from reconciler.base.files import MIB, Document, parse_json, read_edited


def _decoded(data: str) -> str:
    try:
        return base64.b64decode(data).decode(errors="replace")
    except ValueError:
        raise ValueError("the value is not base64") from None


Decoded = Annotated[str, AfterValidator(_decoded)]


class _Table(Document):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"))


class Extension(_Table):
    name: str = ""
    extension: Any = None


class Cluster(_Table):
    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: Decoded = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    proxy_url: str = ""
    extensions: list[Extension] | None = None


class Variable(_Table):
    name: str
    value: str


class Plugin(_Table):
    api_version: str = Field(alias="apiVersion")
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None
    provide_cluster_info: bool = Field(default=False, alias="provideClusterInfo")


class User(_Table):
    token: str = ""
    token_file: str = Field(default="", alias="tokenFile")
    client_certificate: str = ""
    client_certificate_data: Decoded = ""
    client_key: str = ""
    client_key_data: Decoded = ""
    exec: Plugin | None = None
    # These are unsupported. They are parsed only so that the error can name them.
    auth_provider: Any = None
    username: Any = None
    impersonate: Any = Field(default=None, alias="as")


class _Context(_Table):
    cluster: str = ""
    user: str = ""


class _Entry(_Table):
    name: str = ""
    cluster: Cluster | None = None
    context: _Context | None = None
    user: User | None = None


class _File(_Table):
    current_context: str = ""
    clusters: list[_Entry] | None = None
    contexts: list[_Entry] | None = None
    users: list[_Entry] | None = None


def read(path: str) -> tuple[Cluster, User]:
    """Raises OSError or UnreadableError. No message quotes the file, which holds secrets."""
    try:
        file = parse_json(_File, json.dumps(_without_nulls(_document(read_edited(path, MIB))), default=str))
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}" if mark else "the file"
        raise UnreadableError(f"{place} is not valid YAML") from None
    if not file.current_context:
        raise UnreadableError("the file has no current-context; choose one with `kubectl config use-context`")
    context = _named(file.contexts, "context", file.current_context).context
    cluster = _named(file.clusters, "cluster", context.cluster).cluster if context else None
    if not context or not cluster or not cluster.server:
        raise UnreadableError(f"the context {file.current_context} names no server")
    user = _named(file.users, "user", context.user).user if context.user else None
    return cluster, user or User()


def _document(text: str) -> object:
    """Parses the first document, as kubectl does. JSON is tried first, because YAML forbids tabs."""
    with suppress(ValueError):
        return json.loads(text)
    return next(yaml.safe_load_all(text), None) or {}


def _without_nulls(value: object) -> object:
    """To kubectl, a null is a key that is not set."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _named(entries: list[_Entry] | None, kind: str, name: str) -> _Entry:
    for entry in entries or ():
        if entry.name == name:
            return entry
    raise UnreadableError(f"the file has no {kind} named {name}")
