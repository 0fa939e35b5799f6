"""Runs `harness ARGS --ray ...` on a local cluster of two nodes, and kills one midway.

Ray contacts outside addresses, so this refuses to run where there is more than loopback.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare -n`"
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # bring it up
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

from ray.cluster_utils import Cluster  # noqa: E402

work = Path.cwd()
os.chdir("/")  # so that the nodes have only what is shipped to them
node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
try:
    second = cluster.add_node(**node)
    harness = subprocess.Popen([*sys.argv[1:], "--ray", cluster.address], cwd=work)
    marks = Path(os.environ["MARKS"])
    while len(list(marks.iterdir())) < 2 and harness.poll() is None:
        time.sleep(0.05)
    cluster.remove_node(second, allow_graceful=False)
    (marks / "killed").touch()
    sys.exit(harness.wait())
finally:
    cluster.shutdown()
