"""What Helm makes of the chart, with no cluster."""

import base64
import json
import tempfile
import tomllib

import yaml

from reconciler.config import Config

from . import tools

NAME = "gpu-cgroup-reconciler"


def template(values=None, *flags, release=NAME, chart=tools.CHART, program="helm", check=True):
    with tempfile.TemporaryDirectory() as home:
        arguments = ("template", release, chart, "--values=-", f"--kube-version={tools.KUBERNETES}", *flags)
        return tools.run(program, *arguments, home=home, input=json.dumps(values or {}), check=check)


def parse(toml):
    return Config.model_validate(tomllib.loads(toml))


class Rendered:
    """It takes the arguments of `template`."""

    def __init__(self, *arguments, **options):
        self.text = template(*arguments, **options)
        self.objects = list(filter(None, yaml.safe_load_all(self.text)))
        # The token is random, so it is kept out of the objects, which tests compare.
        made = [each["data"].pop("token") for each in self.objects if each["kind"] == "Secret"]
        self.token = base64.b64decode(made[0]).decode() if made else None
        self.kinds = {each["kind"] for each in self.objects}
        self.template = self.only("DaemonSet")["spec"]["template"]
        self.pod = self.template["spec"]
        (self.container,) = self.pod["containers"]
        self.files = {name: text for each in self.objects for name, text in each.get("data", {}).items()}
        self.toml = self.files["reconciler.toml"]
        self.config = parse(self.toml)

    def only(self, kind):
        (found,) = (each for each in self.objects if each["kind"] == kind)
        return found

    def secret_files(self):
        """The Secret and the key behind each file, by its path in the pod."""
        mounts = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        return {
            f"{mounts[volume['name']]}/{item['path']}": {"name": source["secret"]["name"], "key": item["key"]}
            for volume in self.pod["volumes"]
            for source in volume.get("projected", {}).get("sources", ())
            for item in source["secret"]["items"]
        }

    def host_mounts(self):
        """Each mount of a node's directory, with the `path` and `type` of its volume."""
        volumes = {volume["name"]: volume.get("hostPath") for volume in self.pod["volumes"]}
        return [m | volumes[m["name"]] for m in self.container["volumeMounts"] if volumes[m["name"]]]
