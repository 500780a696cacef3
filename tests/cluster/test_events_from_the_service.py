"""The host's service, inside its unit's sandbox, writes Events with a kubelet's credentials."""

import re

import pytest

from tests.rig import GPUS, Pod, wait_until
from tests.rig.fixtures import *  # noqa: F403
from tests.rig.product import UNIT

from .beside import EVENTS_ON, cluster_beside

pytestmark = pytest.mark.kernel


def test_a_real_reload_is_named_on_the_pod(rig, tmp_path):
    with cluster_beside(rig, tmp_path) as cluster:
        cluster.create_namespace("ml")
        spec = {"containers": [{"name": "main", "image": "none"}]}
        created = cluster.create("/api/v1/namespaces/ml/pods", {"metadata": {"name": "train"}, "spec": spec})
        pod = Pod("train", GPUS[:1], "ml", uid=created["metadata"]["uid"])
        rig.kubelet.allocate(pod)
        rig.kubelet.run_cri(pod)
        rig.write(f"/etc/systemd/system/{UNIT.name}", UNIT.read_text())
        rig.reconciler.configure(EVENTS_ON, prevent=False)
        rig.systemctl("start", UNIT.name)
        rig.reconciler.wait_for('source_up{source="kubernetes"}', 1)

        rig.systemctl("daemon-reload")
        wait_until(lambda: len(cluster.get("/api/v1/namespaces/ml/events")["items"]) == 2, "both Events")
        described = cluster.kubectl("describe", "pod", "train", "--namespace=ml")
    print(described)
    cause = r"because systemd was reloaded \(daemon-reload\)"
    assert re.search(rf"GPUAccessLost .* Container main lost access to its GPUs {cause}", described)
    assert re.search(rf"GPUAccessRestored .* again after [\d.]+ m?s.* {cause}", described)
