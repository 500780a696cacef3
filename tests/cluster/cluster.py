"""etcd and kube-apiserver, with TLS, RBAC and service account tokens."""

import contextlib
import http.client
import json
import signal
import socket
import ssl
import subprocess

from tests.support.waiting import wait_until

from . import tools
from .authority import Authority

LOOPBACK = "127.0.0.1"
SERVICE_RANGE = "10.96.0.0/24"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)
        ]


class Cluster:
    """A context manager. Pass an address other than loopback only in a network namespace of your own."""

    def __init__(self, directory, address=LOOPBACK, port=None):
        self.directory = directory
        self._etcd_port, self._peer_port, free = free_ports(3)
        self.address, self.port = address, port or free
        self.url = f"https://{self.address}:{self.port}"
        self.authority = Authority(directory / "pki")
        self.ca_file = self.authority.file
        self._server = self.authority.issue("server", addresses={LOOPBACK, address})
        self.token_signer = self.authority.issue("token-signer")
        self._admin = self.certificate("admin", "system:masters")
        self.kubeconfig = self.kubeconfig_for("admin", certificate=self._admin)
        self.processes = {}

    def __enter__(self):
        try:
            self._start_etcd()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self._kill(name)

    def kubectl(self, *arguments, **options):
        """As the administrator. Returns the output, or with check=False the finished process."""
        return tools.run("kubectl", *arguments, home=self.directory, **options)

    def helm(self, *arguments, program="helm", **options):
        return tools.run(program, *arguments, home=self.directory, **options)

    def request(self, method, path, body=None, token=None):
        """The status and the JSON of an answer, as the administrator or a token's owner."""
        context = ssl.create_default_context(cafile=self.ca_file)
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Content-Type": f"application/{kind}"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        else:
            context.load_cert_chain(*self._admin)
        connection = http.client.HTTPSConnection(self.address, self.port, context=context, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            answer = connection.getresponse()
            is_json = answer.headers.get_content_type() == "application/json"
            return answer.status, json.load(answer) if is_json else answer.read().decode()

    def get(self, path):
        status, found = self.request("GET", path)
        assert status == 200, found
        return found

    def create(self, path, body):
        status, created = self.request("POST", path, body)
        assert status == 201, created
        return created

    def create_namespace(self, name):
        """With the default service account, which a pod needs and no controller is here to make."""
        self.create("/api/v1/namespaces", {"metadata": {"name": name}})
        self.create(f"/api/v1/namespaces/{name}/serviceaccounts", {"metadata": {"name": "default"}})

    def token(self, namespace, service_account):
        """A new token at each call."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token"
        return self.create(path, {"spec": {}})["status"]["token"]

    def certificate(self, user, *groups):
        """The files of a client certificate and its key."""
        return self.authority.issue(user, groups)

    def kubeconfig_for(self, name, *, certificate=None, token=None):
        user = {"token": token}
        if certificate:
            user = {"client-certificate": str(certificate.certificate), "client-key": str(certificate.key)}
        server = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "current-context": "test",
        }
        file = self.directory / f"{name}.kubeconfig"
        file.touch(0o600)
        file.write_text(json.dumps(config))
        return file

    def start(self):
        """Starts the API server, always on the same port, and waits until it is ready."""
        self.spawn(
            tools.program("kube-apiserver"),
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self._server.certificate}",
            f"--tls-private-key-file={self._server.key}",
            f"--client-ca-file={self.ca_file}",
            f"--etcd-servers=https://{LOOPBACK}:{self._etcd_port}",
            f"--etcd-cafile={self.ca_file}",
            f"--etcd-certfile={self._server.certificate}",
            f"--etcd-keyfile={self._server.key}",
            f"--kubelet-certificate-authority={self.ca_file}",
            f"--kubelet-client-certificate={self._admin.certificate}",
            f"--kubelet-client-key={self._admin.key}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self.token_signer.certificate}",
            f"--service-account-signing-key-file={self.token_signer.key}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--authorization-mode=Node,RBAC",
            "--anonymous-auth=false",
            "--allow-privileged",
            # It refuses to publish a loopback address as the endpoint of the `kubernetes` service.
            "--endpoint-reconciler-type=none",
        )
        wait_until(self._is_ready, lambda: f"the API server:\n{self.log('kube-apiserver')[-3000:]}", 120)

    def stop(self):
        """Connections are refused until `start`. etcd keeps the objects."""
        self._kill("kube-apiserver")

    def pause(self):
        """Connections are accepted and never answered, until `resume`."""
        self.processes["kube-apiserver"].send_signal(signal.SIGSTOP)

    def resume(self):
        self.processes["kube-apiserver"].send_signal(signal.SIGCONT)

    def spawn(self, program, *arguments):
        """Runs a server until the cluster ends. It dies with the test run, however that ends."""
        with open(self.directory / f"{program.name}.log", "a") as log:
            command = ["/usr/bin/setpriv", "--pdeathsig=KILL", program, *arguments]
            self.processes[program.name] = subprocess.Popen(
                command, env={}, cwd=self.directory, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def _kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def _start_etcd(self):
        clients, peers = (f"https://{LOOPBACK}:{port}" for port in (self._etcd_port, self._peer_port))
        tls = (
            f"cert-file={self._server.certificate}",
            f"key-file={self._server.key}",
            f"trusted-ca-file={self.ca_file}",
            "client-cert-auth",
        )
        self.spawn(
            tools.program("etcd"),
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
            "--unsafe-no-fsync",
            *(f"--{side}{option}" for side in ("", "peer-") for option in tls),
        )
        # An API server that finds no etcd waits seconds before it tries again.
        wait_until(lambda: "ready to serve" in self.log("etcd"), lambda: f"etcd:\n{self.log('etcd')}")

    def _is_ready(self):
        assert self.processes["kube-apiserver"].poll() is None, self.log("kube-apiserver")[-3000:]
        with contextlib.suppress(OSError):
            return self.request("GET", "/readyz")[0] == 200
        return False
