"""A process that imports everything once, and then forks a fresh process for each job.

The imports take longer than a short job does. A forked job is as isolated as a newly started one:
it has its own memory, GPUs and exit status, and the server itself never trains.

This is the idea of `multiprocessing`'s forkserver. That one does not fit, since it runs the user's
main script again in each job, and serves only the process that started it, not joblib's workers.

A worker connects for each job, sends one line of JSON, and reads the exit status when the job ends.
If the worker hangs up before then, on purpose or because it was killed, the job is asked to stop.
"""

import atexit
import gc
import io
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sparsetrain.cli.imports import lasting_imports

#: Elsewhere the system's libraries do not survive a fork, so each job starts a new interpreter.
CAN_FORK = sys.platform == "linux"
POLL_SECONDS = 0.02
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
#: The address of this process's server, while it has one.
_addresses: list[bytes] = []


class ServerLostError(Exception):
    """The server has died. A job that it had started may still be running."""


@contextmanager
def serving() -> Iterator[bytes]:
    """Give the address of a server that lives as long as the outermost such block.

    It does not wait for the server's imports, so a command enters it before making its own.
    """
    if _addresses:
        yield _addresses[0]
        return
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")  # Linux picks a free name, which needs no file.
        listener.listen(socket.SOMAXCONN)
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,  # It closes if we are killed, which tells the server to end.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _addresses.append(listener.getsockname())
    with process:
        try:
            yield _addresses[0]
        finally:
            _addresses.clear()
            process.kill()  # It has nothing to save, and may still be importing.


def run_job(
    address: bytes,
    file: Path,
    log: Path,
    environment: Mapping[str, str],
    must_stop: Callable[[], bool],
) -> int:
    """Have `sweeps.child` run with this file, and return its status as `subprocess` would."""
    request = {"file": str(file), "log": str(log), "environment": environment}
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            connection.sendall(json.dumps(request).encode() + b"\n")
            while not select.select([connection], [], [], POLL_SECONDS)[0]:
                if must_stop():
                    connection.shutdown(socket.SHUT_WR)
                    break
            return int(connection.recv(32))
    except (OSError, ValueError):
        raise ServerLostError from None


def _serve(listener: socket.socket) -> dict[str, Any]:
    """Fork a process for each request. Only such a process returns, with its request."""
    jobs: dict[int, socket.socket] = {}
    stopped: set[int] = set()
    while True:
        watched = [connection for job, connection in jobs.items() if job not in stopped]
        ready = select.select([sys.stdin, listener, *watched], [], [], POLL_SECONDS)[0]
        for job, connection in list(jobs.items()):
            if connection in ready or sys.stdin in ready:
                stopped.add(job)
                os.kill(job, signal.SIGTERM)  # It saves a checkpoint.
            has_ended, wait_status = os.waitpid(job, os.WNOHANG)
            if has_ended:
                stopped.discard(job)
                with jobs.pop(job), suppress(OSError):
                    connection.sendall(str(os.waitstatus_to_exitcode(wait_status)).encode())
        if sys.stdin in ready:
            os._exit(0)
        if listener not in ready:
            continue
        connection = listener.accept()[0]
        if (request := _request_from(connection)) is None:
            connection.close()
        elif job := os.fork():
            jobs[job] = connection
        else:
            for inherited in (listener, connection, *jobs.values()):
                inherited.close()
            return request


def _request_from(connection: socket.socket) -> dict[str, Any] | None:
    """Returns None for a request that was cut short, and for one from another user's process."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _process, user, _group = struct.unpack("3I", credentials)
    if user != os.geteuid():
        return None
    with suppress(OSError, ValueError), connection.makefile("rb") as lines:
        return dict(json.loads(lines.readline()))
    return None


def _redirect(stream: int, path: str, mode: str) -> None:
    with Path(path).open(mode) as file:
        os.dup2(file.fileno(), stream)


class _Ending:
    """Spares a job the second that Python takes to unload the modules that it was forked with."""

    status: int | None = None

    def leave(self) -> None:
        if self.status is None:  # The job raised or called exit, and Python knows its status.
            return
        # Unloading would also have flushed the files that the user's code has left open.
        for stream in (*gc.get_objects(), sys.stdout, sys.stderr):
            if issubclass(type(stream), io.IOBase):
                with suppress(Exception):
                    stream.flush()
        os._exit(self.status)


def _main() -> None:
    # A terminal's Ctrl-C reaches the server too, which must stay to report how its jobs end. A job
    # inherits the block, so that an early signal waits until the job is ready for it.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    ending = _Ending()
    atexit.register(ending.leave)  # It is registered first, so it runs after all other handlers.
    with lasting_imports():  # A collection in a job would otherwise copy every page of them.
        from sparsetrain.sweeps import child

        child.preload()
    request = _serve(socket.socket(fileno=int(sys.argv[1])))
    _redirect(sys.stdin.fileno(), os.devnull, "rb")
    for stream in (sys.stdout, sys.stderr):
        _redirect(stream.fileno(), request["log"], "ab")
    child.adopt(request["environment"])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    ending.status = child.run(Path(request["file"]))


if __name__ == "__main__":
    _main()
