"""The port's token, TLS and client certificates, as curl and `reconciler status` meet them."""

import codecs
import contextlib
import json
import re
import secrets
import shutil
import socket
import ssl
import subprocess

import pytest

from reconciler.daemon import server
from tests.cluster.authority import Authority
from tests.patches import port
from tests.support.product import toml
from tests.support.waiting import PATIENCE, wait_until
from tests.trouble.checks import see_clean_exit, see_repair
from tests.trouble.launch import free_port
from tests.trouble.switch import NOISE
from tests.workbench import files

pytestmark = pytest.mark.kernel

TOKEN = secrets.token_hex(16)
PROBES, PRIVATE = ("/healthz", "/readyz"), ("/metrics", "/status")
REQUEST = b"GET /healthz HTTP/1.0\r\n\r\n"


class Site:
    """The files of a port's credentials, and its clients."""

    def __init__(self, bench, folder):
        self.bench, self.port = bench, free_port()
        self.servers, self.clients = Authority(folder / "servers"), Authority(folder / "clients")
        self.token_file, self.client_ca_file = folder / "token", folder / "clients.crt"
        self.cert_file, self.key_file = self.servers.issue("daemon", addresses=["127.0.0.1"])
        self.token_file.write_text(TOKEN)
        shutil.copy(self.clients.file, self.client_ca_file)

    def configure(self, *keys, **settings):
        self.scheme = "https" if "cert_file" in keys else "http"
        table = toml({key: getattr(self, key) for key in keys})
        self.bench.configure(f"[http]\n{table}", listen=f"127.0.0.1:{self.port}", **settings)

    def start(self, *keys, patch=(), **settings):
        self.configure(*keys, **settings)
        daemon = self.bench.daemon(patch=port.quick_rotation() + patch)
        assert daemon.port == self.port
        return daemon

    def curl(self, route, *options, token=None, pair=None, scheme=None):
        """The status and the body. The status is 0 if there is no answer."""
        options += ("--header", f"Authorization: Bearer {token}") if token is not None else ()
        options += ("--cert", pair.certificate, "--key", pair.key) if pair else ()
        url = f"{scheme or self.scheme}://127.0.0.1:{self.port}{route}"
        command = ["curl", "-q", "--noproxy", "*", "--cacert", self.servers.file, "-w", "%{http_code}"]
        output = subprocess.run([*command, *options, url], capture_output=True, text=True).stdout
        return int(output[-3:]), output[:-3]

    def code(self, route="/metrics", *options, **credentials):
        return self.curl(route, *options, **credentials)[0]

    def wait_for(self, code, route="/metrics", **credentials):
        wait_until(lambda: self.code(route, **credentials) == code, f"status {code}")

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def connect_with_tls(self):
        context = ssl.create_default_context(cafile=self.servers.file)
        return context.wrap_socket(self.connect(), server_hostname="127.0.0.1")


TLS = ("cert_file", "key_file")


@pytest.fixture
def site(v2, tmp_path):
    return Site(v2, tmp_path)


def is_hung_up_on(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.mark.parametrize("tls", [(), TLS], ids=["plain", "tls"])
def test_without_the_token_a_client_learns_no_name_and_probes_still_work(site, tls):
    site.bench.pod([files.UUIDS[0]], granted=files.with_companions(0), pod_name="other-tenant")
    daemon = site.start("token_file", *tls, log_level="debug", public_status="full")
    assert [site.curl(route) for route in PROBES] == [(200, "ok\n")] * 2
    for route in PRIVATE:
        code, body = site.curl(route, token=TOKEN)
        assert (code, "other-tenant" in body) == (200, True)
        code, body = site.curl(route, "--include")
        assert (code, "other-tenant" in body, "WWW-Authenticate: Bearer" in body) == (401, False, True)

    for wrong in ("", TOKEN[:-1], TOKEN + "0", TOKEN.upper(), "é", "\udcff"):
        assert site.code(token=wrong) == 401
    for route in ("/", "/healthz/../metrics", "/metrics?/healthz", "/%6detrics", f"/metrics?token={TOKEN}"):
        assert site.code(route, "--path-as-is") == 401
    assert site.code("/metrics", "--head") == 401
    assert site.code("/metrics", "-H", f"Authorization: Basic {TOKEN}") == 401
    assert site.code("/metrics", "-H", f"authorization: bearer  {TOKEN}") == 200
    assert site.code(token=f"{TOKEN}\x01") in (400, 401)
    assert site.code("/refusals/1", token=TOKEN) == 404

    assert json.loads(site.bench.cli("status", "--output=json").stdout)["detail"] == "full"
    see_clean_exit(daemon)
    assert TOKEN not in daemon.log


def test_a_token_may_be_saved_in_any_way_and_changed_at_any_time(site):
    site.start("token_file")
    for encode in (
        lambda token: f"{token}\n".encode(),
        lambda token: codecs.BOM_UTF8 + f" {token}\r\n\r\n".encode(),
        lambda token: f"{token}\r\n".encode("utf-16"),
    ):
        token = secrets.token_urlsafe()
        site.token_file.write_bytes(encode(token))
        site.wait_for(200, token=token)
        assert site.code(token=TOKEN) == 401


def test_a_token_file_that_cannot_be_used_admits_nobody_and_stops_no_repair(site, tmp_path):
    container, flag, file = site.bench.gpu_container(0), tmp_path / "hung", site.token_file
    file.unlink()
    daemon = site.start("token_file", patch=port.hung_credentials(flag), source_timeout=0.5)
    faults = [
        (lambda: None, lambda: None, f"{file}: No such file"),
        (lambda: file.write_text("\n"), lambda: None, f"{file} must hold one token"),
        (lambda: file.write_text(f"{TOKEN}\n{TOKEN}"), lambda: None, f"{file} must hold one token"),
        (lambda: (file.unlink(), file.mkdir()), file.rmdir, "not a regular file"),
        (flag.touch, flag.unlink, "no answer in time"),
    ]
    for begin, end, cause in faults:
        begin()
        site.wait_for(401, token=TOKEN)
        wait_until(lambda cause=cause: cause in daemon.log, cause)
        assert (site.code(), site.code(token=""), site.code("/healthz")) == (401, 401, 200)
        see_repair(container, 0)
        end()
        file.write_text(TOKEN)
        site.wait_for(200, token=TOKEN)
    assert TOKEN not in daemon.log


def test_a_client_certificate_or_the_token_will_do(site, tmp_path):
    ours, foreign = site.clients.issue("prometheus"), site.servers.issue("tenant")
    daemon = site.start(*TLS, "client_ca_file")
    assert [site.code(route) for route in (*PROBES, *PRIVATE)] == [200, 200, 401, 401]
    assert (site.code(pair=ours), site.code(pair=foreign), site.code(token=TOKEN)) == (200, 0, 401)
    assert site.code("/healthz", scheme="http") == site.code("/healthz", "--tls-max", "1.2") == 0

    site.configure(*TLS, "client_ca_file", "token_file")
    daemon.reload()
    assert (site.code(pair=ours), site.code(token=TOKEN), site.code()) == (200, 200, 401)

    # A CA that is gone admits nobody, and neither does one that was replaced.
    site.client_ca_file.write_text("")
    site.wait_for(401, pair=ours)
    wait_until(lambda: "must hold CA certificates" in daemon.log, "the cause")
    assert site.code("/healthz") == site.code(token=TOKEN) == 200
    shutil.copy(site.servers.file, site.client_ca_file)
    site.wait_for(200, pair=foreign)
    assert site.code(pair=ours) == 0

    site.configure(*TLS)
    daemon.reload()
    assert site.code() == 200
    site.configure()
    daemon.reload()
    assert site.code() == 200


def test_a_certificate_may_come_late_and_be_renewed(site, tmp_path):
    container, key = site.bench.gpu_container(0), site.key_file.read_bytes()
    encrypt = ["openssl", "pkey", "-aes128", "-passout", "pass:word", "-out", site.key_file]
    subprocess.run(encrypt, input=key, check=True)
    daemon = site.start(*TLS)
    wait_until(lambda: "a certificate and its unencrypted key" in daemon.log, "the cause")
    assert site.code("/healthz") == site.code("/healthz", scheme="http") == 0
    see_repair(container, 0)
    site.key_file.write_bytes(key)
    site.wait_for(200)

    # Halfway through a renewal the old pair is still served.
    renewer = Authority(tmp_path / "renewer")
    renewed = renewer.issue("daemon", addresses=["127.0.0.1"])

    def save_on_windows(source, target):
        target.write_bytes(codecs.BOM_UTF8 + source.read_bytes().replace(b"\n", b"\r\n"))

    save_on_windows(renewed.certificate, site.cert_file)
    wait_until(lambda: "KEY_VALUES_MISMATCH" in daemon.log, "the cause")
    assert site.code() == 200
    save_on_windows(renewed.key, site.key_file)
    site.servers = renewer
    site.wait_for(200)
    assert "PRIVATE KEY" not in daemon.log


def test_a_handshake_holds_up_no_repair(site, tmp_path):
    container, flag = site.bench.gpu_container(0), tmp_path / "held"
    daemon = site.start(*TLS, patch=port.held_handshakes(flag))
    flag.touch()
    with site.connect():
        wait_until(lambda: "held\n" in daemon.log, "the handshake")
        see_repair(container, 0)
    flag.unlink()
    assert site.code() == 200


def test_stalled_and_bad_tls_clients_are_held_to_the_limits(site):
    daemon = site.start(*TLS, patch=port.limits(MAX_CLIENTS=8, DEADLINE=3600))
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(site.connect()) for _ in range(8)]
        stalled[1].sendall(b"\x16\x03\x01\x02")  # the start of a handshake
        idle = stack.enter_context(site.connect_with_tls())
        assert site.code() == 200
        assert is_hung_up_on(stalled[0]) and is_hung_up_on(stalled[1])

        for piece in (REQUEST[:9], REQUEST[9:]):
            idle.sendall(piece)
        assert idle.recv(15) == b"HTTP/1.0 200 OK"
        with site.connect_with_tls() as client:
            client.sendall(b"GET /" + b"a" * 8192)
            assert is_hung_up_on(client)
        stalled[-1].sendall(NOISE)
        assert site.code() == 200
        see_clean_exit(daemon)
    assert " ERROR " not in daemon.log.upper()


def test_a_crowd_of_idle_tls_clients_takes_little_memory(site):
    daemon = site.start(*TLS)

    def resident():
        [line] = re.findall(r"^process_resident_memory_bytes (.*)", site.curl("/metrics")[1], re.M)
        return float(line)

    before = resident()
    with contextlib.ExitStack() as stack:
        for _ in range(2 * server.MAX_CLIENTS):
            stack.enter_context(site.connect())
        assert resident() - before < 24 << 20
        see_clean_exit(daemon)


def test_the_deadline_covers_the_handshake(site):
    site.start(*TLS, patch=port.limits(DEADLINE=0.1))
    with site.connect() as client:
        client.settimeout(30)  # asyncio's own limit for a handshake is 60 s
        assert is_hung_up_on(client)


def test_without_roots_socket_status_uses_the_port_if_it_can_read_the_credentials(site):
    site.start("token_file", *TLS)
    socket_file = site.bench.history_file.with_name("status.sock")
    wait_until(socket_file.exists, "root's socket")
    socket_file.unlink()
    assert json.loads(site.bench.cli("status", "--output=json").stdout)["detail"] == "summary"

    def error():
        site.configure("token_file", *TLS)
        done = site.bench.cli("status")
        assert (done.returncode, done.stdout) == (2, "")
        return " ".join(done.stderr.split())

    site.token_file = site.token_file.with_name("unreadable")
    assert "needs the daemon's token or a client certificate" in (text := error()) and "sudo" in text
    site.cert_file = site.servers.issue("another").certificate
    assert "does not show the certificate in http.cert_file" in error()
    site.cert_file = site.key_file
    assert f"cannot check the port's certificate: {site.key_file} is not in PEM" in error()
