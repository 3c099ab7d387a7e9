"""A Ray cluster of two nodes on loopback. It writes its address to a file, and lives until it is killed."""

import os
import signal
import sys
from pathlib import Path

from strop.batch.cluster import settings, without_api_server

os.environ.update(settings(on_loopback=True))

from ray.cluster_utils import Cluster

cluster = Cluster()
with without_api_server():
    for _ in range(2):
        cluster.add_node(num_cpus=1, object_store_memory=80 << 20, resources={"TPU": 0}, include_dashboard=False)
Path(sys.argv[1]).write_text(cluster.address)
signal.pause()
