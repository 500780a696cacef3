"""The API server's address and CA, and our credentials for it.

They are read again for each connection, so that a rotated token, certificate or CA is used at once.
"""

import base64
import ipaddress
import json
import os
import re
import ssl
import subprocess
import tempfile
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import SplitResult, urlsplit

from reconciler.base.errors import UnreadableError, reason
from reconciler.base.files import MIB, Document, parse_json, read_edited

if TYPE_CHECKING:
    from reconciler.kubernetes.kubeconfig import Cluster, Plugin, User

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
PLUGIN_TIME = 30.0

_TOKEN = re.compile(r"[!-~]*")


class Credentials(NamedTuple):
    server: SplitResult
    tls: ssl.SSLContext | None  # None only for a server on loopback
    token: str
    server_name: str = ""  # to verify in place of the server's host


def load(kubeconfig: str | None) -> Credentials:
    """Raises UnreadableError."""
    try:
        found = _from_kubeconfig(kubeconfig) if kubeconfig else _from_service_account()
        if not _TOKEN.fullmatch(found.token):
            raise UnreadableError("the token has spaces or characters that are not ASCII")
    except (OSError, ValueError, UnreadableError) as error:
        path = error.filename if isinstance(error, OSError) and error.filename != kubeconfig else None
        cause = f"{path}: {reason(error)}" if path else reason(error)
        raise UnreadableError(f"cannot use {kubeconfig or 'the service account'}: {cause}") from error
    return found


def _from_service_account() -> Credentials:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not host or not port:
        raise UnreadableError("this is not a pod; set kubeconfig in [kubernetes]")
    server = _server(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}")
    token = read_edited(f"{SERVICE_ACCOUNT}/token", MIB).strip()
    return Credentials(server, _tls(read_edited(f"{SERVICE_ACCOUNT}/ca.crt", MIB)), token)


def _from_kubeconfig(path: str) -> Credentials:
    from reconciler.kubernetes import kubeconfig  # a pod has no need of the YAML parser

    cluster, user = kubeconfig.read(path)
    _refuse_unsupported(cluster, user)
    folder = os.path.dirname(path)

    def content(data: str, file: str) -> str:
        return data or (read_edited(os.path.join(folder, file), MIB) if file else "")

    token = content("", user.token_file) or user.token
    certificate = content(user.client_certificate_data, user.client_certificate)
    key = content(user.client_key_data, user.client_key)
    authority = content(cluster.certificate_authority_data, cluster.certificate_authority)
    if user.exec and not (token or certificate):
        issued = _run_plugin(user.exec, folder, _cluster_info(cluster, authority))
        token, certificate, key = issued.token, issued.clientCertificateData, issued.clientKeyData

    server, tls = _server(cluster.server), None
    if server.scheme == "https":
        has_authority = cluster.certificate_authority_data or cluster.certificate_authority
        tls = _tls(authority if has_authority else None)
        if certificate:
            _load_client_certificate(tls, certificate, key)
    return Credentials(server, tls, token.strip(), cluster.tls_server_name)


def _refuse_unsupported(cluster: "Cluster", user: "User") -> None:
    if cluster.insecure_skip_tls_verify:
        raise UnreadableError(
            "TLS is always verified; replace insecure-skip-tls-verify with the cluster's CA"
        )
    if cluster.proxy_url:
        raise UnreadableError("proxy-url is not supported; name a server that the node reaches directly")
    for key, value in {
        "auth-provider": user.auth_provider,
        "username": user.username,
        "as": user.impersonate,
    }.items():
        if value:
            raise UnreadableError(f"`{key}` is not supported; use a token, a certificate or an exec plugin")


def _server(url: str) -> SplitResult:
    try:
        server = urlsplit(url.strip() if "://" in url else f"https://{url.strip()}")
        if (
            server.scheme not in ("https", "http")
            or not server.hostname
            or server.port == 0
            or server.username
        ):
            raise ValueError
    except ValueError:
        raise UnreadableError("the server is not of the form https://HOST:PORT") from None
    if server.scheme == "http" and not _is_loopback(server.hostname):
        raise UnreadableError("the server needs https, unless it is on loopback")
    return server


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _tls(authority: str | None) -> ssl.SSLContext:
    """Without a certificate authority, the node's trust store is used."""
    # From Python 3.13 create_default_context() is stricter than Go, and rejects the CA of older clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if authority is None:
        tls.load_default_certs()
        return tls
    try:
        tls.load_verify_locations(cadata=authority.encode("ascii", errors="ignore").decode())
    except (ssl.SSLError, ValueError):
        raise UnreadableError("the certificate authority is not a PEM certificate") from None
    return tls


def _load_client_certificate(tls: ssl.SSLContext, certificate: str, key: str) -> None:
    # OpenSSL takes a key only from a file. This one has no name, and is never on a disk.
    with tempfile.TemporaryFile("w", encoding="utf-8", dir="/dev/shm") as file:
        print(certificate, key, sep="\n", file=file, flush=True)
        try:
            # With no password, OpenSSL would ask for one on the terminal.
            tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        except ssl.SSLError:
            raise UnreadableError(
                "the client certificate and key are not a pair in unencrypted PEM"
            ) from None


class _Issued(Document):
    token: str = ""
    clientCertificateData: str = ""
    clientKeyData: str = ""


class _ExecCredential(Document):
    status: _Issued


def _cluster_info(cluster: "Cluster", authority: str) -> dict[str, object]:
    extensions = {each.name: each.extension for each in cluster.extensions or ()}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "certificate-authority-data": base64.b64encode(authority.encode()).decode(),
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }
    return {key: value for key, value in info.items() if value}


def _run_plugin(plugin: "Plugin", folder: str, cluster_info: dict[str, object]) -> _Issued:
    spec = {"interactive": False, **({"cluster": cluster_info} if plugin.provide_cluster_info else {})}
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    # systemd sets no HOME for a root service, and plugins look there for their settings.
    env = {"HOME": os.path.expanduser("~"), **os.environ}
    env |= {each.name: each.value for each in plugin.env or ()}
    command = os.path.join(folder, plugin.command) if "/" in plugin.command else plugin.command
    try:
        done = subprocess.run(
            [command, *(plugin.args or ())],
            env=env | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PLUGIN_TIME,
        )
    except subprocess.TimeoutExpired:
        raise UnreadableError(f"{command} gave no answer in {PLUGIN_TIME:g} s") from None
    if done.returncode:
        last_error_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise UnreadableError(f"{command} ended with status {done.returncode}: {last_error_line}")
    try:
        return parse_json(_ExecCredential, done.stdout.decode(errors="replace")).status
    except UnreadableError as error:
        raise UnreadableError(f"{command} printed no ExecCredential: {error}") from error
