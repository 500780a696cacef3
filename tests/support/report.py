"""The JSON of `reconciler once`, as the tests read it."""

import json

from .crashes import uncrashed


class Codes(set):
    """The codes of all findings. Called with a container, it gives that container's alone."""

    def __init__(self, findings):
        super().__init__(finding["code"] for finding in findings)
        self._findings = findings

    def __call__(self, container=None):
        return {f["code"] for f in self._findings if container is None or f["container"] == container.id}


class Report(dict):
    """`status` is the command's exit status, and `log` its standard error."""

    def __init__(self, fields, status, log=""):
        super().__init__(fields)
        self.status, self.log = status, log
        self.containers, self.findings = self["containers"], self["findings"]
        self.codes = Codes(self.findings)

    @classmethod
    def printed_by(cls, done, expected_crash=None):
        """From a finished `once --output json`."""
        uncrashed(done, expected_crash)
        assert done.stdout, f"no report, and exit status {done.returncode}:\n{done.stderr}"
        return cls(json.loads(done.stdout), done.returncode, done.stderr)

    def of(self, container):
        """Its entry, or None when it is not listed."""
        found = [entry for entry in self.containers if container.is_entry(entry)]
        assert len(found) <= 1, f"{container.name} is listed more than once"
        return found[0] if found else None

    def state(self, container):
        return (self.of(container) or {}).get("state")

    def messages(self, container):
        """Its findings' messages, by code."""
        return {f["code"]: f["message"] for f in self.findings if f["container"] == container.id}
