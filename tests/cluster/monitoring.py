"""Stand-ins for the Prometheus Operator's resource definitions. They accept any spec."""

from tests.support.waiting import wait_until

GROUP = "monitoring.coreos.com"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def define_monitoring(cluster):
    for kind in ("PodMonitor", "PrometheusRule"):
        plural = f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        cluster.create(DEFINITIONS, {"metadata": {"name": f"{plural}.{GROUP}"}, "spec": spec})
        path = f"/apis/{GROUP}/v1/{plural}"
        wait_until(lambda path=path: cluster.request("GET", path)[0] == 200, f"{kind} to be served")
