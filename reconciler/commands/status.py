"""`reconciler status`: fetches the running daemon's report."""

from reconciler.base.errors import ReconcilerError, UnreadableError
from reconciler.config import Config
from reconciler.daemon import client
from reconciler.output.status import StatusReport

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_NO_DAEMON = "Check `systemctl status gpu-cgroup-reconciler`. `reconciler once --dry-run` needs no daemon."


async def status(config: Config) -> StatusReport:
    """Root gets the full report from the daemon's Unix socket. Other users get what the TCP port serves."""
    directory, failures = config.paths.history, []
    own, other = client.sockets(config)
    for name in (own, other):
        try:
            if found := await client.ask_as_root(config, name, "/status", StatusReport):
                return found
        except UnreadableError as error:
            if name == own:
                failures.append(f"{directory}/{name} ({error})")
    if address := config.address:
        host, port = _LOOPBACK.get(address[0], address[0]), address[1]
        host = f"[{host}]" if ":" in host else host
        try:
            return await client.ask_port(config, f"{host}:{port}", "/status", StatusReport)
        except UnreadableError as error:
            failures.append(f"{host}:{port} ({error})")
    places = " or ".join(failures) or f"{directory}/{own}, and `listen` is off"
    raise ReconcilerError(f"no daemon answers at {places}", _NO_DAEMON)
