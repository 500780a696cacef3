"""`reconciler release`: stops keeping some of a container's GPUs, or keeps them again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from reconciler.base.errors import GoneError, ReconcilerError
from reconciler.commands.once import Audit
from reconciler.core import ids, nodes
from reconciler.core.devices import Device, Driver
from reconciler.core.findings import Code
from reconciler.core.inventory import Gpu, Inventory
from reconciler.core.nodes import DeviceNode
from reconciler.output import report
from reconciler.reconcile import names
from reconciler.reconcile.engine import Engine
from reconciler.reconcile.state import ContainerState, TrackedContainer
from reconciler.sources import process


class _GpuResult(NamedTuple):
    key: str  # the container's
    line: str
    is_kept_and_open: bool


async def release(
    engine: Engine, target: str, gpu_ids: Sequence[str], *, undo: bool
) -> tuple[report.Report, list[str], int]:
    """Returns the report on the container or pod, a sentence on each GPU, and the exit status."""
    picked: dict[TrackedContainer, list[Device]] = {}

    def amend(chosen: list[TrackedContainer]) -> list[TrackedContainer]:
        # Every GPU is checked before anything is written.
        picked.update(_pick(target, chosen, gpu_ids, engine.host.inventory))
        for tracked, gpus in picked.items():
            devices = [*gpus, *_instances_on(gpus, tracked.state, engine.host.inventory)]
            devices = [*devices, *_companions(tracked.state)] if undo else devices
            if error := engine.release(tracked, devices, undo=undo):
                raise ReconcilerError(f"nothing was changed: {error}", Code.RECORD_NOT_KEPT.hint)
        return list(picked)

    snapshot = await Audit(engine).run(lambda: names.find(engine, target, is_order=True), amend)
    said = [each for tracked, gpus in picked.items() for each in _results(engine, tracked, gpus)]
    hint = "`reconciler explain` shows the container's devices."
    more = [Code.RELEASED(each.line, hint)._replace(container=each.key) for each in said if not undo]
    found = report.from_snapshot(snapshot.with_findings(more))
    is_back = all(each.is_kept_and_open for each in said) and not any(c.missing for c in found.containers)
    return found, [each.line for each in said], int(undo and not is_back)


def _devices(state: ContainerState) -> list[Device]:
    found = state.entitlement
    return sorted({*found.devices, *found.absent, *found.unproven, *found.released})


def _companions(state: ContainerState) -> list[Device]:
    """A GPU is no use without nvidiactl and uvm, which an unmount may have released too."""
    return [d for d in state.entitlement.released if not nodes.is_exclusive(DeviceNode(d.driver, d.minor))]


def _gpus(state: ContainerState, inventory: Inventory) -> dict[Device, Gpu]:
    """The record still knows a GPU that has left the node."""
    observation = state.check.evidence.recorded
    known = {gpu.minor: gpu for gpu in (*inventory.gpus, *(observation.gpus if observation else ()))}
    gpus = (device for device in _devices(state) if nodes.is_gpu(DeviceNode(device.driver, device.minor)))
    return {device: known.get(device.minor, Gpu("", device.minor)) for device in gpus}


def _pick(
    target: str, chosen: Sequence[TrackedContainer], gpu_ids: Sequence[str], inventory: Inventory
) -> dict[TrackedContainer, list[Device]]:
    for tracked in chosen:
        entitlement = tracked.state.entitlement
        if entitlement.source == "manager" or tracked.cgroup.user:
            raise ReconcilerError(
                f"the reconciler never grants {target!r} a GPU, so there is nothing to release",
                "Take the GPU away with the program that runs it.",
            )
        if doubt := entitlement.doubt:
            raise ReconcilerError(f"cannot tell which GPUs {target!r} has: {doubt.message}", doubt.hint)
        if entitlement.is_standing_order:
            raise ReconcilerError(
                f"the config names the GPUs of {target!r}, which outranks a release",
                "Remove the GPU from `gpus` in its [[cgroups]] entry, and reload the daemon.",
            )
    given = {tracked: _gpus(tracked.state, inventory) for tracked in chosen}
    every = sorted({gpu for gpus in given.values() for gpu in gpus.values()}, key=lambda gpu: gpu.minor)
    if not every:
        raise ReconcilerError(f"{target!r} was given no GPU", "`reconciler explain` shows its devices.")
    wanted = [each for text in gpu_ids for each in ids.split(text) or [text]]
    for gpu_id in wanted:
        if not any(ids.names_gpu(gpu_id, gpu) for gpu in every):
            raise ReconcilerError(
                f"{gpu_id[:80]!r} names none of the GPUs that {target!r} was given: "
                + ", ".join(map(_described, every)),
                "Name each GPU by its UUID, its PCI address or nvidiaN, and not by its index. Name none to "
                "mean all of them.",
            )
    picked = {
        tracked: [d for d, gpu in gpus.items() if not wanted or any(ids.names_gpu(i, gpu) for i in wanted)]
        for tracked, gpus in given.items()
    }
    return {tracked: gpus for tracked, gpus in picked.items() if gpus}


def _described(gpu: Gpu) -> str:
    known = ", ".join(filter(None, (gpu.uuid.replace("gpu-", "GPU-", 1), gpu.address)))
    return f"nvidia{gpu.minor} ({known})" if known else f"nvidia{gpu.minor}"


def _instances_on(gpus: Sequence[Device], state: ContainerState, inventory: Inventory) -> list[Device]:
    caps = [device for device in _devices(state) if device.driver == Driver.CAPS]
    on_them = inventory.capabilities_of(gpu.minor for gpu in gpus) if caps else set()
    return [device for device in caps if DeviceNode(device.driver, device.minor) in on_them]


def _results(engine: Engine, tracked: TrackedContainer, gpus: Sequence[Device]) -> Iterator[_GpuResult]:
    state, proc = tracked.state, engine.host.config.paths.proc
    assert state.container
    with suppress(GoneError):
        with engine.filters.of(tracked) as device_filter:
            actual, pids = device_filter.read(state.desired), device_filter.own[0][1].pids()
        opened = list(process.open_nodes(proc, pids))
        for gpu in gpus:
            is_released, is_open = gpu in state.entitlement.released, actual.allows(gpu.request)
            access = f"can {'still ' * is_released}open it" if is_open else "cannot open it"
            holders = (
                process.read(proc, pid) for pid in sorted({d.pid for d in opened if d.path == gpu.path})
            )
            held = ", ".join(f"{each.pid} ({each.name})" for each in holders if each)
            line = (
                f"{state.container.label}: {gpu.path} is {'released' if is_released else 'kept'}, and the "
                f"container {access}. "
                + (f"It is held by PID {held}." if held else "No process there holds it.")
            )
            yield _GpuResult(tracked.cgroup.key, line, is_open and not is_released)
