"""Tests against a real etcd and kube-apiserver. No controller, scheduler or kubelet runs."""

import pytest

pytest.register_assert_rewrite("tests.cluster.chart", "tests.cluster.cluster", "tests.cluster.tools")
