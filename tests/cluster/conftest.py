import pytest

from .cluster import Cluster
from .monitoring import define_monitoring


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        define_monitoring(cluster)
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Shared, so each test uses names of its own. A test may leave it stopped or paused."""
    yield shared_cluster
    if "kube-apiserver" in shared_cluster.processes:
        shared_cluster.resume()
    else:
        shared_cluster.start()
