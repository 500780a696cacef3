import pytest

from tests.rig.fixtures import *  # noqa: F403
from tests.support.needs import on


@pytest.fixture(params=[on(2, "rig"), on(1, "rig_rc93")])
def any_rig(request):
    """Each cgroup version, with a runc under which a routine operation takes the GPUs."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[252, 247], ids=["systemd-252", "systemd-247"])
def systemd_rig(request, boot):
    """Up to 249 systemd's program has no name, and is detached during a reload."""
    rig = boot(2, systemd=request.param)
    assert rig.systemctl("show", "--property=Version", "--value").startswith(str(request.param))
    return rig
