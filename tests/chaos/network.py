"""A network in which one worker can be cut off from the Temporal server. It needs Linux, `unshare`, `nsenter` and `ip`.

The session moves into a user and a network namespace of its own, so it needs no privileges and cannot touch the
machine's network. The worker gets a second network namespace, whose 127.0.0.1 is routed to the session's. It still
reaches the model, the tools' service and the store during a partition, so its calls continue.
"""

import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from support.fork_server import ForkServer

_UNSHARE = ("unshare", "--user", "--map-root-user", "--net")
_OUTER_NAMESPACE = "CHAOS_OUTER_NAMESPACE"
_SESSION_IP, _WORKER_IP = "10.0.0.1", "10.0.0.2"
# The rule that delivers local packets normally comes first, where no rule could drop one.
_PREPARE = (
    "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet",
    "ip rule add priority 100 lookup local",
    "ip rule delete priority 0",
)
_CONNECT = """
import socket, sys
try:
    socket.create_connection(("127.0.0.1", int(sys.argv[1])), timeout=1)
except OSError as error:
    print(type(error).__name__)
"""


def enter_own_namespace():
    """Start this program again in new namespaces, unless that has been done."""
    if _OUTER_NAMESPACE in os.environ:
        _require_own_namespace()
        _run((), "ip link set lo up")
        return
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        sys.exit(f"Partitions need Linux with util-linux and iproute2; {', '.join(missing)} is not on PATH.")
    if (trial := subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)).returncode:
        sys.exit(f"Partitions need user namespaces, which this machine refuses: {trial.stderr.strip()}")
    os.environ[_OUTER_NAMESPACE] = _current_namespace()
    os.execvp("unshare", [*_UNSHARE, sys.executable, *sys.orig_argv[1:]])


class Network:
    def __init__(self, enter, forks, server_port):
        self.forks = forks
        """Starts a worker in the namespace that can be cut off."""
        self._enter, self._port = enter, server_port

    @contextmanager
    def partition(self):
        """Drop every packet between the worker and the server. Each side drops on arrival, so no sender is told."""
        self._change_rules("add")
        try:
            yield
        finally:
            self._change_rules("delete")

    def connection_error(self):
        """Connect to the server as the worker would, and return the name of the error, if there is one."""
        command = [*self._enter, sys.executable, "-I", "-S", "-c", _CONNECT, str(self._port)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def _change_rules(self, verb):
        _run((), f"ip rule {verb} priority 1 iif to-worker ipproto tcp dport {self._port} blackhole")
        _run(self._enter, f"ip rule {verb} priority 1 iif to-session ipproto tcp sport {self._port} blackhole")


@contextmanager
def worker_network(server_port):
    """Create the worker's namespace, and yield its `Network`."""
    _require_own_namespace()
    # This process keeps the namespace alive until its input is closed.
    command = ["unshare", "--net", "sh", "-c", "echo ready && read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            sys.exit("The worker's network namespace could not be created.")
        enter = ("nsenter", f"--target={holder.pid}", "--net")
        _run(
            (),
            *_PREPARE,
            f"ip link add name to-worker type veth peer name to-session netns {holder.pid}",
            f"ip address add {_SESSION_IP}/30 dev to-worker",
            "ip link set to-worker up",
        )
        _run(
            enter,
            *_PREPARE,
            f"ip address add {_WORKER_IP}/30 dev to-session",
            "ip link set to-session up",
            f"ip route add 127.0.0.1 via {_SESSION_IP}",
        )
        with closing(ForkServer(prefix=enter)) as forks:
            yield Network(enter, forks, server_port)


def _current_namespace():
    return str(Path("/proc/self/ns/net").readlink())


def _require_own_namespace():
    current = _current_namespace()
    if os.environ.get(_OUTER_NAMESPACE, current) == current:
        sys.exit("Refusing to change a network that is not the session's own.")


def _run(prefix, *commands):
    subprocess.run([*prefix, "sh", "-c", " && ".join(commands)], check=True)
