"""A real Prometheus scrapes real daemons on loopback, each set up as the chart sets up its two sides."""

import contextlib
import json
import subprocess
from http.client import HTTPConnection

import pytest

from tests.deploy.support import need
from tests.support.product import toml
from tests.support.waiting import PATIENCE, wait_until
from tests.workbench.bench import Bench

from .authority import Authority
from .chart import NAME
from .cluster import LOOPBACK, free_ports
from .monitoring import client_settings
from .variants import variant

pytestmark = pytest.mark.cgroup_v2


def errors_of_scrapes(port):
    """By job, for the targets that have been scraped."""
    with (
        contextlib.suppress(ConnectionError),
        contextlib.closing(HTTPConnection(LOOPBACK, port, PATIENCE)) as api,
    ):
        api.request("GET", "/api/v1/targets")
        if (answer := api.getresponse()).status == 200:
            targets = json.load(answer)["data"]["activeTargets"]
            return {it["scrapePool"]: it["lastError"] for it in targets if it["health"] != "unknown"}
    return {}


def test_the_podmonitor_is_admitted_by_its_token_or_its_certificate_and_not_without(tmp_path):
    need("prometheus", "prometheus")
    servers, clients = Authority(tmp_path / "servers"), Authority(tmp_path / "clients")
    serving, scraper = servers.issue("daemon", names=[NAME]), clients.issue("prometheus")
    (tmp_path / "token").write_text(variant("monitoring").token)
    secrets = {
        f"{NAME}-token": {"token": tmp_path / "token"},
        "serving": {"tls.crt": serving.certificate, "tls.key": serving.key, "ca.crt": servers.file},
        "scraper": {"tls.crt": scraper.certificate, "tls.key": scraper.key, "ca.crt": clients.file},
    }

    def file_of(name, key):
        return secrets[name][key]

    with Bench(2) as bench:
        jobs = []
        for name in ("monitoring", "tls"):
            rendered = variant(name)
            mounted, settings = rendered.secret_files(), rendered.config.http.model_dump(exclude_none=True)
            bench.configure("[http]\n" + toml({key: file_of(**mounted[it]) for key, it in settings.items()}))
            job = {"static_configs": [{"targets": [f"{LOOPBACK}:{bench.daemon().port}"]}]}
            (endpoint,) = rendered.only("PodMonitor")["spec"]["podMetricsEndpoints"]
            jobs.append(job | client_settings(endpoint, file_of) | {"job_name": name})
            endpoint = {"scheme": endpoint.get("scheme", "http"), "tlsConfig": endpoint.get("tlsConfig", {})}
            endpoint["tlsConfig"] = {key: it for key, it in endpoint["tlsConfig"].items() if key != "cert"}
            jobs.append(job | client_settings(endpoint, file_of) | {"job_name": f"{name}-stranger"})

        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        [port] = free_ports(1)
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with subprocess.Popen([*command, f"--web.listen-address={LOOPBACK}:{port}"], cwd=tmp_path) as process:
            try:
                refused = "server returned HTTP status 401 Unauthorized"
                wanted = {
                    "monitoring": "",
                    "tls": "",
                    "monitoring-stranger": refused,
                    "tls-stranger": refused,
                }
                wait_until(lambda: errors_of_scrapes(port) == wanted, lambda: str(errors_of_scrapes(port)))
            finally:
                process.kill()
