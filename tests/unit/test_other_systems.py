"""Sources and advice on systems that cannot run here."""

import asyncio
import os
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from reconciler.base.errors import UnreadableError
from reconciler.base.health import Health
from reconciler.config import Config, Paths
from reconciler.doctor import nodefacts, readiness
from reconciler.prevention.systemd import Systemd
from reconciler.sources import devicenodes, docker, nvml


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.symlink(target, path)


@pytest.mark.parametrize("target", ["/dev/nvidia0", "../nvidia0"])
def test_a_link_in_the_hosts_dev_stays_on_the_host(tmp_path, target):
    link(tmp_path / "dev/char/195:0", target)
    assert devicenodes.named_by(Paths(root=str(tmp_path)), "/dev/char/195:0") == f"{tmp_path}/dev/nvidia0"


def test_so_do_the_alternatives_that_lead_to_nvml(tmp_path):
    link(tmp_path / "usr/lib64/libnvidia-ml.so.1", "/etc/alternatives/nvml")
    link(tmp_path / "etc/alternatives/nvml", "/usr/lib64/libnvidia-ml.so.550.54")
    (tmp_path / "usr/lib64/libnvidia-ml.so.550.54").touch()
    assert nvml.installed(str(tmp_path)) == f"{tmp_path}/usr/lib64/libnvidia-ml.so.550.54"


@pytest.mark.parametrize(("version", "needs_links"), [(239, True), (240, False)])
def test_an_old_systemd_needs_the_links_beside_cdi_under_any_runc(
    monkeypatch, tmp_path, version, needs_links
):
    (tmp_path / "run/systemd/system").mkdir(parents=True)
    monkeypatch.setattr(nodefacts, "has_char_links", lambda host: False)
    monkeypatch.setattr(Systemd, "version", AsyncMock(return_value=version))
    host = SimpleNamespace(
        inventory=SimpleNamespace(loaded=True),
        config=Config(paths=Paths(root=str(tmp_path))),
        timeout=lambda: 5,
        runtimes=SimpleNamespace(runc=AsyncMock(return_value="1.1.12")),
    )
    found = asyncio.run(readiness.assess(SimpleNamespace(host=host, registry=()), {"kubelet"}, []))
    assert [each.code for each in found.blockers] == ["no-char-links"] * needs_links


def ask_docker(folder, count, delay, seconds, body=b'{"Name": "/job"}'):
    async def answer(request):
        if request.path == "/version":
            return web.json_response({"ApiVersion": "1.41"})
        await asyncio.sleep(delay)
        return web.Response(body=body, content_type="application/json")

    async def ask():
        paths = Paths(docker_socket=f"{folder}/docker.sock")
        server = web.Server(answer, handler_cancellation=True)
        async with await asyncio.get_running_loop().create_unix_server(server, paths.docker_socket):
            client = docker.Docker(paths, Health("docker"), lambda: seconds)
            return await asyncio.gather(*(client.inspect("id") for _ in range(count)), return_exceptions=True)

    return asyncio.run(ask())


def test_the_wait_for_a_slot_is_no_timeout_while_docker_answers(tmp_path):
    assert {facts.name for facts in ask_docker(tmp_path, 250, 0.06, 1)} == {"job"}


def test_an_answer_past_the_limit_is_refused(tmp_path):
    [error] = ask_docker(tmp_path, 1, 0, 30, body=b" " * (docker.LIMIT + 1))
    assert "larger than the limit of 16 MiB" in str(error)


def test_the_requests_that_wait_behind_a_hung_docker_end_with_the_first(tmp_path):
    assert all(isinstance(each, UnreadableError) for each in ask_docker(tmp_path, 5000, 3600, 0.5))
