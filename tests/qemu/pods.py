"""Several pods on one node, and the checks that every runtime under a kubelet must pass."""

from collections import Counter
from collections.abc import Callable

from tests.qemu.container import Container
from tests.qemu.kubelet import Kubelet, container
from tests.qemu.machine import TIMEOUT
from tests.qemu.node import Node
from tests.support.report import Report
from tests.support.waiting import wait_until


class Pods:
    """Running containers, each with the NVIDIA devices that it is entitled to."""

    def __init__(self, node: Node):
        self.node = node
        self.devices: dict[Container, set[str]] = {}

    @classmethod
    def three_tenants(cls, node: Node, kubelet: Kubelet) -> "Pods":
        """`train` and `serve` have a GPU each, and `web` has none."""
        kubelet.create("train", container("train", gpus=1))
        # A shared PID namespace needs a pause container, which CRI-O otherwise leaves out.
        kubelet.create("serve", container("serve", gpus=1), shareProcessNamespace=True)
        kubelet.create("web", container("web"))
        pods = cls(node)
        train, serve = pods.add("train"), pods.add("serve")
        assert train.requested_gpu() != serve.requested_gpu()
        pods.add("web", has_gpu=False)
        return pods

    def add(self, name: str, *, has_gpu: bool = True) -> Container:
        # Each search of the guest's processes holds up the start that we are waiting for.
        wait_until(lambda: self.node.machine.call("find_probe", name), name, TIMEOUT, longest_pause=4)
        running = Container(self.node.machine, name)
        self.devices[running] = self.node.driver.devices_of(running.requested_gpu()) if has_gpu else set()
        return running

    def end(self, running: Container, status: int) -> None:
        del self.devices[running]
        running.exit(status)

    @property
    def with_gpus(self) -> list[Container]:
        return [running for running, devices in self.devices.items() if devices]

    def wait_until_lost(self, *only: Container) -> None:
        for running in only or self.with_gpus:
            running.wait_for(set(), self.devices[running])
            running.wait_until_has_only(set())

    def wait_until_each_has_only_its_own(self) -> None:
        for running, devices in self.devices.items():
            running.wait_until_has_only(devices)
            assert not running.allowed(self.node.driver.uvm() - devices)

    def wait_until_prevented(self) -> None:
        for running in self.with_gpus:
            running.wait_until_prevented(self.devices[running])

    def assert_audit_finds(self, state: str, runtime: str) -> Report:
        """The report lists the containers with GPUs and no others, such as sandboxes."""
        report = self.node.reconciler.audit()
        assert {entry["id"] for entry in report.containers} == {running.id for running in self.with_gpus}
        for running in self.with_gpus:
            entry, devices = report.of(running), self.devices[running]
            assert (entry["state"], set(entry["expected"])) == (state, devices)
            assert set(entry["missing"]) == (devices if state == "drifted" else set())
            assert entry["evidence"].startswith("checkpoint")
            identity = entry["runtime"], entry["namespace"], entry["container"]
            assert identity == (runtime, "default", running.name)
        return report

    def assert_is_repaired_after(self, trigger: Callable[[], object], *hurt: Container) -> None:
        """The daemon must be running with prevention off."""
        reconciler = self.node.reconciler
        wanted = reconciler.repairs() + len(hurt or self.with_gpus)
        trigger()
        reconciler.wait_for_repairs(wanted)
        self.wait_until_each_has_only_its_own()
        assert reconciler.repairs("failed") == 0

    def triggers_in_history(self, running: Container) -> Counter[str]:
        """How many of its incidents had each kind of trigger. Stopping the daemon stores the last ones."""
        assert not self.node.reconciler.running
        incidents = self.node.reconciler.history(running.id)
        for incident in incidents:
            assert (incident["namespace"], incident["container"]) == ("default", running.name)
        return Counter(incident["trigger"]["kind"] for incident in incidents)
