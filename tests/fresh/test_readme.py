"""The README's commands in a bare Debian root, whose own Python is the oldest or the newest that we name.

The root shares this host's network, since the commands download what they need.
"""

import os
import re
import shutil
import subprocess

import pytest

from tests.deploy.support import run
from tests.rig.image import CHECKOUT, bare_root

pytestmark = pytest.mark.kernel

# What reaches the package indexes from this host.
NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/pip.conf", "/etc/ssl/certs/ca-certificates.crt")
ENTER = """
mount -t overlay -o "lowerdir=$1,upperdir=$2/changes,workdir=$2/work" overlay "$2/root"
for folder in dev proc sys; do mount --rbind /$folder "$2/root/$folder"; done
exec chroot "$2/root" sh -ec "cd /home/user/clone; $3"
"""
# The first command as a user would run it, and then that user's tests.
AS_USER = """
useradd --home-dir /home/user user
chown -R user /home/user
echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
setpriv --reuid=user --regid=user --clear-groups env HOME=/home/user sh -e /commands
"""


@pytest.mark.parametrize(("suite", "python"), [("bullseye", "3.9"), ("trixie", "3.13")])
def test_the_readmes_commands(suite, python, tmp_path):
    first, second, *_ = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    assert "sudo tests/run" in second
    changes = tmp_path / "changes"
    for folder in ("work", "root", "changes/home/user", "changes/etc/ssl/certs"):
        (tmp_path / folder).mkdir(parents=True)
    for file in filter(os.path.exists, NETWORK):
        shutil.copy(file, changes / file[1:])
    run("git", "clone", "--quiet", "--no-hardlinks", CHECKOUT, changes / "home/user/clone")
    (changes / "commands").write_text(f"python3 --version\n{first}tests/run\n")
    run("chmod", "-R", "go+rX", changes)

    command = ["unshare", "--mount", "sh", "-ec", ENTER, "sh", bare_root(suite), tmp_path, AS_USER]
    # uv would otherwise trust only the authorities that it was built with.
    environment = {"PATH": f"{os.defpath}:/usr/sbin", "SSL_CERT_FILE": NETWORK[-1]}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith(f"Python {python}.")
    assert "The self-test passed" in done.stdout
    assert re.search(r"\d{3} passed", done.stdout)
