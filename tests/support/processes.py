"""Commands in processes of their own, and servers on the loopback interface."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

RUN = [sys.executable, "-m", "sparsetrain.run"]


def start(command):
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, f"It ended early: {process.stderr.read()}"
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def served(handler):
    """The address of a loopback server. A path stands for a server of its files."""
    if isinstance(handler, Path):
        handler = partial(SimpleHTTPRequestHandler, directory=handler)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(*arguments, ranks=2):
    """The command for several ranks that meet on the loopback interface."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    return ["env", "GLOO_SOCKET_IFNAME=lo", *launch, *arguments]
