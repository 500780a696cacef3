"""Sources and advice on systems that cannot run here."""

import asyncio
import os
from types import SimpleNamespace

import pytest

from reconciler.base.errors import UnreadableError
from reconciler.commands import cure, nodefacts
from reconciler.config import Config, Paths
from reconciler.sources import docker
from reconciler.sources.nvidia import hostnodes, nvml


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.symlink(target, path)


@pytest.mark.parametrize("target", ["/dev/nvidia0", "../nvidia0"])
def test_a_link_in_the_hosts_dev_stays_on_the_host(tmp_path, target):
    link(tmp_path / "dev/char/195:0", target)
    assert hostnodes.named_by(Paths(root=str(tmp_path)), "/dev/char/195:0") == f"{tmp_path}/dev/nvidia0"


def test_so_do_the_alternatives_that_lead_to_nvml(tmp_path):
    link(tmp_path / "usr/lib64/libnvidia-ml.so.1", "/etc/alternatives/nvml")
    link(tmp_path / "etc/alternatives/nvml", "/usr/lib64/libnvidia-ml.so.550.54")
    (tmp_path / "usr/lib64/libnvidia-ml.so.550.54").touch()
    assert nvml.installed(str(tmp_path)) == f"{tmp_path}/usr/lib64/libnvidia-ml.so.550.54"


@pytest.mark.parametrize(("systemd", "needs_links"), [(239, True), (240, False)])
def test_an_old_systemd_needs_the_links_beside_cdi_under_any_runc(
    monkeypatch, tmp_path, systemd, needs_links
):
    monkeypatch.setattr(nodefacts, "has_char_links", lambda host: False)
    host = SimpleNamespace(
        inventory=SimpleNamespace(loaded=True),
        config=Config(paths=Paths(root=str(tmp_path))),
        files=SimpleNamespace(checkpoint=SimpleNamespace(present=True)),
    )
    advice = cure.lasting_cure(host, (), {"runc": "1.1.12"}, systemd)
    assert ("create-dev-char-symlinks" in advice, "CDI" in advice) == (needs_links, True)


def ask_docker(monkeypatch, count, delay, seconds):
    async def get(*_):
        await asyncio.sleep(delay)
        return 200, b'{"Name": "/job"}'

    async def ask():
        client = docker.Docker("", seconds)
        return await asyncio.gather(*(client.inspect("id") for _ in range(count)), return_exceptions=True)

    monkeypatch.setattr(docker.unixhttp, "get", get)
    return asyncio.run(ask())


def test_the_wait_for_a_slot_is_no_timeout_while_docker_answers(monkeypatch):
    assert {facts.name for facts in ask_docker(monkeypatch, 250, 0.06, 1)} == {"job"}


def test_the_requests_that_wait_behind_a_hung_docker_end_with_the_first(monkeypatch):
    assert all(isinstance(each, UnreadableError) for each in ask_docker(monkeypatch, 5000, 3600, 0.5))
