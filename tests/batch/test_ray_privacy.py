"""A local Ray never reaches for a cloud's metadata service. These tests must pass before strop pins another version.

They start no process and open no socket: the calls that would are replaced by mocks, which record them.
"""

import os
import re
import socket
import tomllib
from pathlib import Path
from unittest import mock

import pytest

import strop
from strop.batch import cluster


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail(f"something tried to reach {arguments}")

    for owner, name in ((socket.socket, "connect"), (socket.socket, "connect_ex"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, refuse)
    with mock.patch.dict(os.environ, cluster.settings(on_loopback=True)):
        import ray

        yield ray


def test_the_pinned_version_is_the_tested_one(ray):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"ray=={cluster.TESTED_RAY}" in project["optional-dependencies"]["ray"]
    assert ray.__version__ == cluster.TESTED_RAY


def test_only_usage_statistics_and_tpus_lead_to_a_metadata_service(ray):
    root = Path(ray.__file__).parent
    sources = {path.relative_to(root).as_posix(): path.read_text("utf-8") for path in root.rglob("*.py")}

    def having(pattern):
        return {name for name, text in sources.items() if re.search(pattern, text) and "test_utils" not in name}

    statistics, api_server = "_common/usage/usage_lib.py", "dashboard/modules/usage_stats/usage_stats_head.py"
    assert having(r"//(169\.254\.169\.254|metadata\.google)") == {statistics, "_private/accelerators/tpu.py"}
    azure = "autoscaler/_private/_azure/node_provider.py"  # only for a cluster that `ray up` has made there
    assert having(r"get_cloud_from_metadata_requests|get_cluster_config_to_report") == {statistics, api_server, azure}


def test_the_api_server_is_left_out(ray, monkeypatch):
    from ray._private import node, services

    def start_head(*arguments, **options):
        head = mock.MagicMock(_gcs_address=None, _gcs_client=None, all_processes={})
        head.get_log_file_names.return_value = None, None
        method = node.Node.start_api_server
        head.start_api_server = lambda **options: method(head, **options)
        node.Node.start_head_processes(head)

    monkeypatch.setattr(services, "start_api_server", started := mock.Mock(return_value=(None, None)))
    monkeypatch.setattr(ray, "init", start_head)
    cluster._join(cluster.LOCAL, 1)
    started.assert_not_called()
    start_head()
    started.assert_called_once()


def test_a_tpu_is_not_asked_about(ray, monkeypatch):
    from ray._private.accelerators import tpu
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    def resolve(*arguments, num_gpus=0, resources=None, **options):
        spec = ResourceAndLabelSpec(1, num_gpus, 1 << 30, 1 << 30, resources=resources)
        spec.resolve(is_head=True, node_ip_address="127.0.0.1")

    monkeypatch.setattr(tpu, "_get_tpu_metadata", asked := mock.Mock(return_value=None))
    monkeypatch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", staticmethod(lambda: 4))
    monkeypatch.setattr(ray, "init", resolve)
    cluster._join(cluster.LOCAL, 1)
    asked.assert_not_called()
    resolve()
    asked.assert_called()


def test_another_version_may_join_a_cluster_but_not_start_one(ray, monkeypatch):
    monkeypatch.setattr(ray, "__version__", "3.0.0")
    monkeypatch.setattr(ray, "init", init := mock.Mock())
    with pytest.raises(strop.StropError, match=r"starts only Ray .* this is 3\.0\.0"):
        cluster._join(cluster.LOCAL, 1)
    init.assert_not_called()
    cluster._join("auto", 1)
    init.assert_called_once()
