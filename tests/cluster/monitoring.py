"""Stand-ins for the Prometheus Operator. Its resource definitions here accept any spec."""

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


def client_settings(endpoint, file_of):
    """The keys of a scrape config for a PodMonitor's credentials. `file_of` takes a Secret's name and key."""
    settings = {"scheme": endpoint.get("scheme", "http")}
    if authorization := endpoint.get("authorization"):
        file = file_of(**authorization["credentials"])
        settings["authorization"] = {"type": authorization["type"], "credentials_file": str(file)}
    if tls := endpoint.get("tlsConfig"):
        secrets = {"ca_file": tls["ca"]["secret"]}
        if "cert" in tls:
            secrets |= {"cert_file": tls["cert"]["secret"], "key_file": tls["keySecret"]}
        files = {setting: str(file_of(**secret)) for setting, secret in secrets.items()}
        settings["tls_config"] = {"server_name": tls["serverName"], **files}
    return settings
