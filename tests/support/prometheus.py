"""A real Prometheus in a rig's network, and the dashboard's queries for it."""

import contextlib
import json
import math
import socket
import socketserver
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import yaml

from .guest.loopback import PORT
from .images import CHECKOUT
from .waiting import wait_until

MONITORING = CHECKOUT / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())


class Prometheus:
    def __init__(self, rig):
        self._rig = rig
        self._start = time.time()

    def api(self, route, **parameters):
        status, body = self._rig.request(f"/api/v1/{route}?{urlencode(parameters)}", port=9090)
        assert status == 200, f"{parameters}: {body}"
        return json.loads(body)["data"]

    def now(self, query):
        return self.api("query", query=query)["result"]

    def values(self, query, *labels):
        """The value of each series, by those of its labels."""
        found = self.now(query)
        values = {tuple(s["metric"].get(name, "") for name in labels): float(s["value"][1]) for s in found}
        assert len(values) == len(found), found
        return values

    def ever(self, query):
        """The labels and the highest value of each series that the query has had since the start."""
        found = self.api("query_range", query=query, start=self._start, end=time.time(), step=0.1)["result"]
        numbers = [
            (s["metric"], [float(v) for _, v in s["values"] if math.isfinite(float(v))]) for s in found
        ]
        return [(labels, max(values)) for labels, values in numbers if values]

    def alerts(self, name):
        return [a["labels"] for a in self.api("alerts")["alerts"] if a["labels"]["alertname"] == name]


def shipped_config(interval="1s"):
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": interval, "evaluation_interval": interval}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    return config


def serve_dcgm(rig, page):
    """A stand-in for dcgm-exporter. Returns its job. Other files in /run/dcgm are served too."""
    rig.write("/run/dcgm/metrics.txt", page)
    rig.spawn("busybox", "httpd", "-f", "-p", "127.0.0.1:9400", "-h", "/run/dcgm")
    return {
        "job_name": "dcgm",
        "metrics_path": "/metrics.txt",
        "static_configs": [{"targets": ["127.0.0.1:9400"]}],
    }


@contextlib.contextmanager
def running(rig, config, folder):
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = ["nsenter", f"--target={rig.init_pid}", "--net", "prometheus", "--config.file=prometheus.yml"]
    command += ["--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:9090"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_until(lambda: rig.request("/-/ready", port=9090)[0] == 200, "Prometheus")
            yield Prometheus(rig)
        finally:
            process.kill()


@contextlib.contextmanager
def forwarded(source, target):
    """An address on the loopback of one rig that leads to the daemon of another."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            target.enter_network()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", PORT)) as daemon:
                daemon.sendall(self.request.recv(65536))
                while data := daemon.recv(65536):
                    self.request.sendall(data)

    with ThreadPoolExecutor(1, initializer=source.enter_network) as thread:
        server = thread.submit(socketserver.ThreadingTCPServer, ("127.0.0.1", 0), Relay).result()
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()


def panels(*, of_questions):
    """Each panel's queries by its title: those in the rows of the fleet's questions, or all the others."""
    found, is_question = {}, False
    for panel in DASHBOARD["panels"]:
        if panel["type"] == "row":
            is_question = panel["title"].endswith("?")
        elif is_question == of_questions:
            found[panel["title"]] = [target["expr"] for target in panel["targets"]]
    return found


def expand(query, period="6h"):
    """What Grafana sends when every node is selected."""
    (instance,) = (v for v in DASHBOARD["templating"]["list"] if v["name"] == "instance")
    query = query.replace("$instance", instance["allValue"])
    return query.replace("$__rate_interval", "1m").replace("$__range", period)
