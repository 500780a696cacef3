"""A certificate authority that lives as long as one test cluster."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Pair(NamedTuple):
    certificate: Path
    key: Path


class Authority:
    def __init__(self, directory):
        self._directory = directory
        directory.mkdir(parents=True)
        self.file, self._key = self._create(
            "ca", "/CN=test-ca", ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"]
        )

    def issue(self, user, groups=(), addresses=()):
        """A client certificate, which also serves at these IP addresses."""
        subject = "".join(f"/O={group}" for group in groups) + f"/CN={user}"
        extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
        if addresses:
            extensions.append("subjectAltName=" + ",".join(f"IP:{address}" for address in addresses))
        return self._create(
            user.replace(":", "-"), subject, extensions, "-CA", self.file, "-CAkey", self._key
        )

    def _create(self, name, subject, extensions, *signer):
        pair = Pair(self._directory / f"{name}.crt", self._directory / f"{name}.key")
        command = [
            *("openssl", "req", "-x509", "-config", "/dev/null", "-days", "2", "-subj", subject, *signer),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"),
            *("-out", pair.certificate, "-keyout", pair.key),
            *(word for extension in extensions for word in ("-addext", extension)),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return pair
