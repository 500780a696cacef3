"""What a container asks for, as the toolkit reads it from the OCI spec and its own config."""

import os
import sys

CONFIG = "/etc/nvidia-container-runtime/config.toml"
LIST_FOLDER = "/var/run/nvidia-container-devices/"
VARIABLE = "NVIDIA_VISIBLE_DEVICES"
SUPPORTED = "compat32,compute,display,graphics,ngx,utility,video"


def read_config():
    if not os.path.exists(CONFIG):
        return {}
    import tomllib  # It is slow to load, and most rigs have no config.

    with open(CONFIG, "rb") as file:
        return tomllib.load(file)


class Request:
    def __init__(self, spec, config):
        self._spec, self._config = spec, config
        self.env = dict(entry.partition("=")[::2] for entry in spec["process"].get("env", []))
        self.privileged = "CAP_SYS_ADMIN" in (spec["process"].get("capabilities") or {}).get("bounding", [])
        self._old_image = bool(self.env.get("CUDA_VERSION")) and not self.env.get("NVIDIA_REQUIRE_CUDA")

    def listed(self, *variables):
        """The names in these variables. None asks for nothing, and [] for the driver alone."""
        values = [self.env[variable] for variable in variables if variable in self.env]
        if not values and self._old_image:
            return ["all"]
        names = [name for name in map(str.strip, ",".join(values).split(",")) if name]
        if not names or "void" in names:
            return None
        keyword = next((name for name in names if name in ("all", "none")), None)
        return {"all": ["all"], "none": []}.get(keyword, names)

    def devices(self):
        mounted = [name for name in self._mounted() if not name.startswith(("cdi/", "imex/"))]
        swarm = [name.strip() for name in self._config.get("swarm-resource", "").split(",")]
        variables = [name for name in swarm if name in self.env] or [VARIABLE]
        return mounted or (self.listed(*variables) if self._trusts_variables() else None)

    def imex_channels(self):
        if self._config.get("features", {}).get("ignore-imex-channel-requests"):
            return []
        mounted = [name.removeprefix("imex/") for name in self._mounted() if name.startswith("imex/")]
        listed = self.listed("NVIDIA_IMEX_CHANNELS") if self._trusts_variables() else None
        return mounted or [name for name in listed or () if name != "all"]

    def capabilities(self):
        configured = self._config.get("supported-driver-capabilities", "all")
        supported = set((SUPPORTED if configured == "all" else configured).split(","))
        value = self.env.get("NVIDIA_DRIVER_CAPABILITIES", "all" if self._old_image else "")
        asked = {name.strip() for name in value.split(",")} - {""}
        if "all" in asked:
            return supported
        if asked - supported:
            sys.exit(f"the toolkit does not support the capabilities {sorted(asked - supported)}")
        return asked or supported & {"compute", "utility"}

    def _trusts_variables(self):
        setting = "accept-nvidia-visible-devices-envvar-when-unprivileged"
        return self.privileged or self._config.get(setting, True)

    def _mounted(self):
        """A list by volume mount is /dev/null mounted once for each name."""
        if not self._config.get("accept-nvidia-visible-devices-as-volume-mounts"):
            return []
        mounts = (mount for mount in self._spec.get("mounts", []) if mount.get("source") == "/dev/null")
        paths = dict.fromkeys(os.path.normpath(mount["destination"]) for mount in mounts)
        return [path.removeprefix(LIST_FOLDER) for path in paths if path.startswith(LIST_FOLDER)]
