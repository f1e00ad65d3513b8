"""Starts processes that have imported JAX already, which is most of the life of many of them.

A server imports JAX, starts no back end, and forks for each request. The child runs a module as
`python -m` would, and exits as any interpreter does. It is handed over to the process that asked
for it, so that one can wait for its status.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading

from support import python_path

_PRELOADED = ("jax", "jax.numpy", "jax.export", "pytest")
#: The variables that the interpreter or those modules read as they start.
_READ_AT_START = ("JAX_", "LD_", "OMP_", "OPENBLAS_", "PYTHON")
_NAMESPACES = ("net", "uts", "mnt")
_PR_SET_CHILD_SUBREAPER = 36
_lock = threading.Lock()


class Child:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, pid):
        self.pid, self.returncode = pid, None

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, flags)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self):
        return self.poll(0)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def can_serve(env):
    """Whether a fork would behave as a fresh interpreter does with these variables."""
    return _read_at_start(env) == _read_at_start(_server()[1])


def start(module, argument, env, log, beside=None):
    """Runs `python -u -m module argument` in a session of its own, with its output in `log`. It
    takes the network, the mounts and the host name of the process `beside`, if there is one."""
    with _lock:
        server = _server()[0]
        print(json.dumps([module, argument, env, str(log), os.getcwd(), beside]), file=server.stdin)
        return Child(int(server.stdout.readline()))


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


@functools.cache
def _server():
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    env, pipe = {**os.environ, "PYTHONPATH": python_path()}, subprocess.PIPE
    command = [sys.executable, "-u", "-m", "support.zygote"]
    server = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True, bufsize=1)
    atexit.register(server.communicate, timeout=30)  # It ends when its input does.
    return server, env


def _next_child():
    """Serves requests until there are none. It returns only in a child, with that one's request."""
    for line in sys.stdin:
        reader, writer = os.pipe()
        if (middle := os.fork()) == 0:
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            os.setsid()
            while os.getppid() == middle:
                os.sched_yield()
            os.write(writer, b"%d" % os.getpid())
            os.close(reader), os.close(writer)
            return json.loads(line)
        os.close(writer), os.waitpid(middle, 0)
        with open(reader) as answer:
            print(answer.read())
    sys.exit()


def _join_namespaces(pid):
    with contextlib.ExitStack() as stack:
        for file in [stack.enter_context(open(f"/proc/{pid}/ns/{kind}")) for kind in _NAMESPACES]:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), "setns failed", file.name)


def _become(module, argument, env, log, folder, beside):
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for file, descriptor in [(nothing, 0), (output, 1), (output, 2)]:
            os.dup2(file.fileno(), descriptor)
    if beside:
        _join_namespaces(beside)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = [argument]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for name in _PRELOADED:
        importlib.import_module(name)
    _become(*_next_child())
