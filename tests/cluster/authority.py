"""A certificate authority that lives as long as one test cluster."""

import subprocess
from pathlib import Path
from typing import NamedTuple

# Python 3.13 insists on key ids, and only OpenSSL 3 adds them unasked.
KEY_ID = "subjectKeyIdentifier=hash"


class Pair(NamedTuple):
    certificate: Path
    key: Path


class Authority:
    def __init__(self, directory):
        self._directory = directory
        directory.mkdir(parents=True)
        self.file, self._key = pair = self._pair("ca")
        extensions = (
            "-addext",
            "basicConstraints=critical,CA:TRUE",
            "-addext",
            "keyUsage=critical,keyCertSign",
        )
        _openssl(
            *_new_key(pair, "/CN=test-ca"),
            "-x509",
            "-days",
            "2",
            "-addext",
            KEY_ID,
            *extensions,
            "-out",
            self.file,
        )

    def issue(self, user, groups=(), addresses=(), names=()):
        """A client certificate, which also serves at these IP addresses and DNS names."""
        subject = "".join(f"/O={group}" for group in groups) + f"/CN={user}"
        extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
        extensions += [KEY_ID, "authorityKeyIdentifier=keyid"]
        if alternatives := [*(f"IP:{address}" for address in addresses), *(f"DNS:{name}" for name in names)]:
            extensions.append("subjectAltName=" + ",".join(alternatives))
        pair = self._pair(user.replace(":", "-"))
        settings = self._directory / "extensions"
        settings.write_text("\n".join(extensions))
        # In two steps, since OpenSSL 1.1 cannot sign with `req`.
        request = _openssl(*_new_key(pair, subject))
        signer = ("-CA", self.file, "-CAkey", self._key, "-CAcreateserial")
        _openssl(
            "x509",
            "-req",
            "-days",
            "2",
            *signer,
            "-extfile",
            settings,
            "-out",
            pair.certificate,
            input=request,
        )
        return pair

    def _pair(self, name):
        return Pair(self._directory / f"{name}.crt", self._directory / f"{name}.key")


def _new_key(pair, subject):
    # OpenSSL 1.1 needs a config with a section for names, though it is empty.
    settings = pair.key.with_suffix(".cnf")
    settings.write_text("[req]\ndistinguished_name = names\n[names]\n")
    curve = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256")
    return "req", "-config", settings, "-subj", subject, *curve, "-nodes", "-keyout", pair.key


def _openssl(*arguments, **options):
    done = subprocess.run(["openssl", *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
