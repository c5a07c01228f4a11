"""Sweeps on a real Ray cluster. test_ray.py runs this in a network namespace of its own.

Two nodes each have an H100 and an A100, as recordings. What the command said goes to NAME.txt.
"""

import fcntl
import os
import signal
import socket
import struct
import threading
import time
from pathlib import Path

import ray
from click.testing import CliRunner
from ray.cluster_utils import Cluster

from lttune.cli import main
from lttune.tuning.options import Options
from tests.tuning.workers.troubled import Troubled

_SET_FLAGS, _UP = 0x8914, 1


def isolate():
    """Ray asks outside addresses for the machine's own, so there must be no way out."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        assert Path("/proc/net/route").read_text().count("\n") <= 1


def sweep(name, address, disaster=None):
    """`disaster` strikes mid-sweep, and gets the pid of an actor."""
    log = Path(f"{name}.log").absolute()
    log.touch()
    recordings = {"0": Path("H100.csv").absolute(), "1": Path("A100.csv").absolute()}
    Options.backend_maker = lambda _: Troubled(recordings, seconds_a_problem=0.2, log=log)

    def strike():
        while len(lines := log.read_text().splitlines()) < 12:
            time.sleep(0.01)
        disaster(int(lines[0].split()[1]))

    if disaster:
        threading.Thread(target=strike, daemon=True).start()
    flags = ["--replay", "H100.csv", "--ray", address, "-o", f"{name}.csv"]
    result = CliRunner().invoke(main, ["tune", *flags], catch_exceptions=False)
    Path(f"{name}.txt").write_text(f"{result.stderr}exit {result.exit_code}")


def wait_for_free_gpus(address):
    with ray.init(address):
        while ray.available_resources().get("GPU") != 4:
            time.sleep(0.1)


if __name__ == "__main__":
    isolate()

    small = {"num_cpus": 0, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
    # A lost node is noticed in seconds, where the default takes a minute.
    alert = {"health_check_period_ms": 1000, "health_check_timeout_ms": 5000}
    head = {**small, "num_gpus": 0, "include_dashboard": False, "_system_config": alert}
    sweep("closed-port", "127.0.0.1:9")
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        sweep("no-gpu", cluster.address)
        nodes = [cluster.add_node(**small, num_gpus=2) for _ in range(2)]
        wait_for_free_gpus(cluster.address)
        sweep("killed-actor", cluster.address, lambda pid: os.kill(pid, signal.SIGKILL))
        wait_for_free_gpus(cluster.address)
        sweep("lost-node", cluster.address, lambda _: nodes[0].kill_raylet())
    finally:
        cluster.shutdown()
