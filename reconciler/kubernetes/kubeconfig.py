"""Fills lightkube's Cluster and User from a kubeconfig or the pod's service account.

lightkube 1.0's own loader falls short of kubectl's. It reads only UTF-8, drops keys that we must refuse,
misses a relative `tokenFile`, and cannot run a v1 plugin. No message here quotes a value that may be secret.
"""

import base64
import ipaddress
import json
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import yaml
from lightkube.config.kubeconfig import SERVICE_ACCOUNT
from lightkube.config.models import Cluster, User

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, read_edited

PLUGIN_TIME = 30.0

_OTHER_CREDENTIALS = "use a token, a certificate or an exec plugin"
_REFUSED = {
    "insecure-skip-tls-verify": "TLS is always verified, so name the cluster's CA",
    "proxy-url": "name a server that the node reaches directly",
    "auth-provider": _OTHER_CREDENTIALS,
    "username": _OTHER_CREDENTIALS,
    "as": _OTHER_CREDENTIALS,
}

_Table = dict[str, Any]


class Context(NamedTuple):
    """It holds the contents of every file, so it can be used with no capabilities."""

    cluster: Cluster
    user: User
    server_name: str | None
    plugin_spec: _Table


@contextmanager
def explained(path: str | None) -> Iterator[None]:
    """Names the source of the credentials in an error about them."""
    try:
        yield
    except (OSError, ValueError, msgspec.ValidationError, UnreadableError) as error:
        file = getattr(error, "filename", None)
        cause = reason(error) if file in (None, path) else f"{file}: {reason(error)}"
        raise UnreadableError(f"cannot use {path or 'the service account'}: {cause}") from error


def read(path: str | None) -> Context:
    cluster_keys, user_keys = _current_context(path) if path else _service_account()
    for key, advice in _REFUSED.items():
        if cluster_keys.get(key) or user_keys.get(key):
            raise UnreadableError(f"`{key}` is not supported; {advice}")
    cluster, user = msgspec.convert(cluster_keys, Cluster), msgspec.convert(user_keys, User)
    folder = os.path.dirname(path or "")

    def content(data: str | None, file: str | None) -> str | None:
        if data:
            return _decoded(data)
        return read_edited(os.path.join(folder, file), MIB) if file else None

    authority = _encoded(content(cluster.certificate_auth_data, cluster.certificate_auth))
    cluster = Cluster(_checked_server(cluster_keys.get("server", "")), certificate_auth_data=authority)
    token = content(None, user.token_file) or user.token
    certificate = content(user.client_cert_data, user.client_cert)
    user = _user(token, certificate, content(user.client_key_data, user.client_key)) or User(exec=user.exec)

    spec: _Table = {"interactive": False}
    if user.exec:
        if "/" in user.exec.command:
            user.exec.command = os.path.join(folder, user.exec.command)
        if user_keys["exec"].get("provideClusterInfo"):
            spec["cluster"] = _cluster_info(cluster, cluster_keys)
    return Context(cluster, user, msgspec.convert(cluster_keys.get("tls-server-name"), str | None), spec)


def _service_account() -> tuple[_Table, _Table]:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not host or not port:
        raise UnreadableError("this is not a pod; set kubeconfig in [kubernetes]")
    server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    cluster = {"server": server, "certificate-authority": f"{SERVICE_ACCOUNT}/ca.crt"}
    return cluster, {"tokenFile": f"{SERVICE_ACCOUNT}/token"}


def _current_context(path: str) -> tuple[_Table, _Table]:
    document = msgspec.convert(_parse(read_edited(path, MIB)) or {}, _Table)
    if not (name := document.get("current-context")):
        raise UnreadableError("the file has no current-context; choose one with `kubectl config use-context`")

    def entry(kind: str, name: object) -> _Table:
        for each in msgspec.convert(document.get(f"{kind}s") or [], list[_Table]):
            if each.get("name") == name:
                keys = msgspec.convert(each.get(kind) or {}, _Table)
                return {key: value for key, value in keys.items() if value is not None}
        raise UnreadableError(f"the file has no {kind} named {name}")

    context = entry("context", name)
    user = entry("user", context["user"]) if context.get("user") else {}
    return entry("cluster", context.get("cluster")), user


def _parse(text: str) -> object:
    """Parses the first document, as kubectl does. JSON is tried first, because YAML forbids tabs."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return next(yaml.safe_load_all(text), None)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}" if mark else "the file"
        raise UnreadableError(f"{place} is not valid YAML") from None


def _checked_server(url: str) -> str:
    url = url.strip() if "://" in url else f"https://{url.strip()}"
    with suppress(ValueError):
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if is_valid and (
            parts.scheme == "https" or (parts.scheme == "http" and _is_loopback(parts.hostname))
        ):
            return url
    raise UnreadableError("the server needs the form https://HOST:PORT, or http:// on loopback")


def _is_loopback(host: str | None) -> bool:
    return host == "localhost" or ipaddress.ip_address(host or "").is_loopback


def _decoded(data: str) -> str:
    try:
        return base64.b64decode(data).decode(errors="replace")
    except ValueError:
        raise UnreadableError("a certificate or key is not base64") from None


def _encoded(pem: str | None) -> str | None:
    """The newline keeps an empty CA file from counting as no CA, which would trust the node's."""
    return None if pem is None else base64.b64encode(f"{pem}\n".encode()).decode()


def _user(token: str | None, certificate: str | None, key: str | None) -> User | None:
    token = (token or "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UnreadableError("the token has spaces or characters that are not ASCII")
    if not certificate:
        return User(token=token) if token else None
    key = key or certificate
    if re.search(r"BEGIN ENCRYPTED|4,ENCRYPTED", key):  # OpenSSL would ask for the password on the terminal.
        raise UnreadableError("the client key is encrypted")
    return User(token=token or None, client_cert_data=_encoded(certificate), client_key_data=_encoded(key))


def _cluster_info(cluster: Cluster, keys: _Table) -> _Table:
    info = msgspec.to_builtins(cluster) | {"tls-server-name": keys.get("tls-server-name")}
    for each in msgspec.convert(keys.get("extensions", []), list[_Table]):
        if each.get("name") == "client.authentication.k8s.io/exec":
            info["config"] = each.get("extension")
    return {key: value for key, value in info.items() if value}


def with_plugin(context: Context) -> Context:
    """Runs the user's exec plugin, if there is one, and puts what it issues in its place."""
    if not (plugin := context.user.exec):
        return context
    request = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": context.plugin_spec}
    # systemd sets no HOME for a root service, and plugins look there for their settings.
    env = {"HOME": os.path.expanduser("~"), **os.environ}
    env |= {each.name: each.value for each in plugin.env or ()}
    try:
        done = subprocess.run(
            [plugin.command, *(plugin.args or ())],
            env=env | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PLUGIN_TIME,
        )
    except subprocess.TimeoutExpired:
        raise UnreadableError(f"{plugin.command} gave no answer in {PLUGIN_TIME:g} s") from None
    if done.returncode:
        last_error_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise UnreadableError(f"{plugin.command} ended with status {done.returncode}: {last_error_line}")
    try:
        issued = msgspec.convert(json.loads(done.stdout)["status"], dict[str, str | None])
    except (ValueError, LookupError, TypeError, msgspec.ValidationError):
        raise UnreadableError(f"{plugin.command} printed no ExecCredential") from None
    user = _user(issued.get("token"), issued.get("clientCertificateData"), issued.get("clientKeyData"))
    return context._replace(user=user or User())
