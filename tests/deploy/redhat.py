"""Makes a Debian 12 rig into a node that dnf manages, since no root of RHEL can be had."""

from builder.project import GLIBC
from tests.rig.image import cached

from .support import rpmbuild

# Debian has all of these, but rpm's database does not know.
BASE = f"""\
Name: base
Version: 9
Release: 1
Summary: What the node has
License: none
BuildArch: noarch
Provides: glibc = {GLIBC}, util-linux, /bin/sh, system-release(releasever) = 9, system-release
%description
%files
"""


def convert(rig):
    folder = cached("base", [BASE], lambda out: rpmbuild(BASE, out / "base.rpm"))
    rig.copy_in(folder / "base.rpm", "/packages/base.rpm")
    # Ansible chooses the package manager by the distribution's name.
    rig.write("/etc/os-release", 'NAME="Rocky Linux"\nID=rocky\nVERSION_ID=9\n')
    rig.write("/etc/redhat-release", "Rocky Linux release 9\n")
    # Debian's rpm keeps its database in the user's home.
    rig.write("/etc/rpm/macros", "%_dbpath /var/lib/rpm\n")
    # dnf refuses to install without a repository.
    rig.write("/etc/yum.repos.d/empty.repo", "[empty]\nname=Empty\nbaseurl=file:///srv/empty\ngpgcheck=0\n")
    rig.write("/srv/empty/repodata/repomd.xml", '<repomd xmlns="http://linux.duke.edu/metadata/repo"/>\n')
    rig.run("rpm", "--install", "/packages/base.rpm")
