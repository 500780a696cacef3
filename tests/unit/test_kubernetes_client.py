"""Kubeconfigs as people write them, and answers that no sound API server gives."""

import asyncio
import base64
import contextlib
import json
import os
import socket
import ssl
import subprocess
import threading
import time

import pytest
import yaml

from reconciler.config import Config
from reconciler.kubernetes import delivery

SECRET = "s3cret"
ALLOWED = b'{"spec": {}, "status": {"allowed": true}}'
ENCRYPTED = base64.b64encode(b"-----BEGIN ENCRYPTED PRIVATE KEY-----").decode()
KUBECONFIG = """\
apiVersion: v1
kind: Config
preferences: {{}}
current-context: gpu
contexts:
- {{name: other, context: {{cluster: missing}}}}
- {{name: gpu, context: {{cluster: here, user: node}}}}
clusters:
- name: here
  cluster: {{server: "{server}", {cluster}}}
users:
- name: node
  user: {{{user}}}
"""


def kubeconfig(server="https://127.0.0.1:1", cluster="", user=f"token: {SECRET}"):
    return KUBECONFIG.format(server=server, cluster=cluster, user=user)


def deliver(config):
    result = asyncio.run(delivery.deliver(config, []))
    assert SECRET not in result.problem
    assert "unexpected" not in result.problem
    return result


@pytest.fixture
def check(tmp_path):
    def check(text, encoding="utf-8", seconds=10):
        file = tmp_path / "kubeconfig"
        if text is not None:
            file.write_text(text, encoding)
        return deliver(Config(source_timeout=seconds, kubernetes={"kubeconfig": str(file)}))

    return check


@contextlib.contextmanager
def server(*pieces, pause=0.0, tls=None):
    """Answers each connection with these bytes. Yields its URL and the requests."""
    requests = []

    def serve(listener):
        with contextlib.suppress(OSError):
            while True:
                plain = listener.accept()[0]
                with tls.wrap_socket(plain, server_side=True) if tls else plain as peer:
                    request = b""
                    while not request.endswith(b"}") and (chunk := peer.recv(65536)):
                        request += chunk
                    requests.append(request)
                    for piece in pieces:
                        peer.sendall(piece)
                        time.sleep(pause)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, args=(listener,))
        thread.start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}", requests
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_kubeconfig_is_read_however_it_was_saved(check, encoding, newline):
    with server(b"HTTP/1.0 201 Created\r\n\r\n" + ALLOWED) as (url, requests):
        assert check(kubeconfig(f"{url}/k8s/c-1/").replace("\n", newline), encoding).problem == ""
    assert requests[0].startswith(b"POST /k8s/c-1/apis/authorization.k8s.io/")
    assert f"Bearer {SECRET}\r\n".encode() in requests[0]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
        lambda text: f"---\n{text}---\n",
        lambda text: text.replace("token:", "client-certificate: null, token:"),
        lambda text: text.replace("clusters:\n", "clusters:\n- {name: unused, cluster: {}}\n"),
        lambda text: text.replace("{cluster: missing}", "{namespace: default}"),
    ],
    ids=["JSON with tabs", "document marks", "null", "cluster with no server", "context with no cluster"],
)
def test_what_kubectl_accepts_is_accepted(check, rewrite):
    with server(b"HTTP/1.0 201 Created\r\n\r\n" + ALLOWED) as (url, _):
        assert check(rewrite(kubeconfig(url))).problem == ""


def test_a_plugin_gets_a_home_and_the_cluster_if_it_asks(check, tmp_path, monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    script = (
        f"""cd {tmp_path}; echo "$KUBERNETES_EXEC_INFO" >info; echo '{{"status": {{"token": "'$HOME'"}}}}'"""
    )
    plugin = {"apiVersion": "v1", "command": "sh", "args": ["-uc", script], "provideClusterInfo": True}
    extensions = "extensions: [{name: client.authentication.k8s.io/exec, extension: {audience: gpu}}]"
    with server(b"HTTP/1.0 201 Created\r\n\r\n" + ALLOWED) as (url, requests):
        assert check(kubeconfig(url, extensions, f"exec: {json.dumps(plugin)}")).problem == ""
    assert f"Bearer {os.path.expanduser('~')}\r\n".encode() in requests[0]
    told = json.loads((tmp_path / "info").read_text())["spec"]["cluster"]
    assert told == {"server": url, "config": {"audience": "gpu"}}


@pytest.mark.kernel
def test_another_users_files_are_read_and_a_plugin_has_no_capabilities(tmp_path):
    private = tmp_path / "private"
    private.mkdir(0o700)
    plugin = tmp_path / "plugin"
    plugin.write_text(
        "#!/bin/sh\necho $(grep -hE '^(CapPrm|NoNewPrivs)' /proc/$PPID/status /proc/$$/status) >&2; exit 1"
    )
    plugin.chmod(0o700)
    (private / "token").write_text(SECRET, "utf-16")
    os.chown(private, 65534, 65534)
    config = Config(kubernetes={"kubeconfig": str(private / "kubeconfig")})
    with server(b"HTTP/1.0 201 Created\r\n\r\n" + ALLOWED) as (url, requests):
        (private / "kubeconfig").write_text(kubeconfig(url, user="tokenFile: token"))
        assert deliver(config).problem == ""
    assert f"Bearer {SECRET}\r\n".encode() in requests[0]

    (private / "kubeconfig").write_text(kubeconfig(user=f"exec: {{apiVersion: v1, command: {plugin}}}"))
    assert deliver(config).problem.count("CapPrm: 0000000000000000 NoNewPrivs: 1") == 2


def test_a_plugin_may_lie_beside_the_kubeconfig_and_no_proxy_is_used(check, tmp_path, monkeypatch):
    (tmp_path / "plugin").write_text("""#!/bin/sh\necho '{"status": {"token": "issued"}}'""")
    (tmp_path / "plugin").chmod(0o700)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with server(b"HTTP/1.0 201 Created\r\n\r\n" + ALLOWED) as (url, requests), server() as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy)
        assert check(kubeconfig(url, user="exec: {apiVersion: v1, command: ./plugin}")).problem == ""
    assert (b"Bearer issued\r\n" in requests[0], proxied) == (True, [])


def test_an_older_clusters_ca_is_trusted_under_the_name_in_the_kubeconfig(check, tmp_path):
    """It has no key usage, which Python 3.13 demands by default and Go does not."""
    (tmp_path / "empty.cnf").write_text("[req]\ndistinguished_name = names\n[names]\n")
    script = """
        new='openssl req -config empty.cnf -newkey rsa:2048 -nodes'
        $new -x509 -subj /CN=ca -addext basicConstraints=CA:TRUE -keyout ca.key -out ca.crt
        echo subjectAltName=DNS:api.test >names
        $new -subj /CN=api -keyout key | openssl x509 -req -CA ca.crt -CAkey ca.key -set_serial 1 \\
            -extfile names -out crt
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "crt", tmp_path / "key")
    with server(b"HTTP/1.0 201 Created\r\n\r\n" + ALLOWED, tls=tls) as (url, _):
        assert (
            check(kubeconfig(url, "certificate-authority: ca.crt, tls-server-name: api.test")).problem == ""
        )


def test_a_delivery_that_hangs_is_ended(check, monkeypatch):
    monkeypatch.setattr(delivery, "STALL", 0.01)
    assert "no answer in 0.01 s" in check(kubeconfig()).problem


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "kubeconfig: No such file"),
        ("", "kubectl config use-context"),
        (f"a: 1\ntoken: [{SECRET}\n", "line 3 is not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        (SECRET, "Expected `object`"),
        (kubeconfig().replace("context: gpu", "context: other"), "no cluster named missing"),
        (kubeconfig().replace("user: node", "user: nobody"), "no user named nobody"),
        (kubeconfig(user=f"token: [{SECRET}]"), "$.token"),
        (kubeconfig(user=f'token: "{SECRET}\\nHost: x"'), "the token has spaces"),
        (kubeconfig(user="tokenFile: gone"), "/gone: No such file"),
        (kubeconfig(user="client-certificate-data: YQ=="), "not a pair"),
        (kubeconfig(user="client-certificate-data: Y"), "not base64"),
        (kubeconfig(user=f"client-certificate-data: {ENCRYPTED}"), "key is encrypted"),
        (kubeconfig(user=f"username: me, password: {SECRET}"), "`username` is not supported"),
        (kubeconfig(user="as: admin"), "`as` is not supported"),
        (kubeconfig(cluster="insecure-skip-tls-verify: true"), "TLS is always verified"),
        (kubeconfig(user="auth-provider: {name: gcp}"), "`auth-provider` is not supported"),
        (kubeconfig(user="exec: {apiVersion: v1, command: no-such-plugin}"), "no-such-plugin: No such file"),
        (kubeconfig(user="exec: {apiVersion: v1, command: 'false'}"), "false ended with status 1"),
        (kubeconfig(user=f"exec: {{apiVersion: v1, command: echo, args: [{SECRET}]}}"), "no ExecCredential"),
        (kubeconfig(cluster="certificate-authority: /dev/null"), "the CA is not in PEM"),
        (kubeconfig(cluster="proxy-url: 'http://127.0.0.1:1'"), "`proxy-url` is not supported"),
        (kubeconfig("http://cluster.invalid"), "https://HOST:PORT"),
        (kubeconfig(f"https://me:{SECRET}@127.0.0.1:1"), "https://HOST:PORT"),
        (kubeconfig().replace('"https://127.0.0.1:1"', "6443"), "$.server"),
        (kubeconfig("ftp://127.0.0.1"), "https://HOST:PORT"),
        (kubeconfig("https://127.0.0.1:port"), "https://HOST:PORT"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_kubeconfig_that_cannot_be_used_says_why_and_quotes_no_secret(check, text, complaint):
    assert complaint in check(text).problem


def test_outside_a_pod_it_asks_for_a_kubeconfig(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert "set kubeconfig in [kubernetes]" in deliver(Config()).problem


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (b"", "is cut short"),
        (b"SSH-2.0\r\n", "is not HTTP"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "not from a Kubernetes API server"),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\n" + b"[" * 100_000, "not from a Kubernetes API server"),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\nBearer " + SECRET.encode(), "answers 502"),
        (b"HTTP/1.0 307 Moved\r\nLocation: /elsewhere\r\n\r\n", "answers 307"),
    ],
    ids=["closed", "not HTTP", "not JSON", "deep", "echo", "redirect"],
)
def test_a_strange_answer_is_a_problem(check, answer, complaint):
    with server(answer) as (url, requests):
        assert complaint in check(kubeconfig(url)).problem
    assert len(requests) == 1


def test_an_answer_that_trickles_is_cut_off(check):
    with server(b"HTTP/1.0 201 Created\r\n\r\n", *[b" "] * 600, ALLOWED, pause=0.05) as (url, _):
        assert "no answer in time" in check(kubeconfig(url), seconds=0.3).problem


def test_a_server_that_asks_for_a_pause_is_heard(check):
    with server(b"HTTP/1.0 429 Too Many Requests\r\nRetry-After: 7\r\n\r\n") as (url, _):
        assert check(kubeconfig(url)).retry_after == 7
