"""Runs a function of a test module in several processes, under `jax.distributed`.

    def count_devices(extra):
        return jax.device_count() + extra

    assert launch.run(count_devices, 1, processes=2, devices=2) == [5, 5]

The function is at the top level of its module. Its arguments and result are pickled.
"""

import contextlib
import ctypes
import faulthandler
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import TESTS, python_path, zygote

_POLL_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1


class Job:
    """Running processes. Every wait ends at the job's deadline, with all output in the error."""

    def __init__(self, folder, timeout):
        #: Each process, with the methods of a `subprocess.Popen` to kill or stop it.
        self.processes = []
        #: A temporary folder that goes with the job.
        self.folder = folder
        self._deadline = time.monotonic() + timeout

    def output(self, idx):
        """What a process has printed so far, on both streams."""
        return (self.folder / f"{idx}.log").read_text(errors="replace")

    def wait_for_output(self, idx, text):
        """Waits until a process has printed `text`."""
        self._wait_on(idx, lambda: text in self.output(idx), f"print {text!r}")

    def value(self, idx):
        """What the function returned in one process, which need not have exited yet."""
        path = self.folder / f"{idx}.result"
        self._wait_on(idx, path.exists, "return")
        return pickle.loads(path.read_bytes())

    def wait(self, idx):
        """Waits until a process has exited, and returns its status."""
        self._wait_on(idx, lambda: self.processes[idx].poll() is not None, "exit")
        return self.processes[idx].returncode

    def results(self):
        """Waits until all have exited cleanly, and returns their values. One failure ends it."""
        while True:
            statuses = [process.poll() for process in self.processes]
            if any(statuses):
                self._fail(f"the exit statuses are {statuses}")
            if None not in statuses:
                return [self.value(idx) for idx in range(len(statuses))]
            self._pause("the job did not end")

    def _wait_on(self, idx, done, action):
        while not done():
            if self.processes[idx].poll() is not None and not done():
                self._fail(f"process {idx} exited, and did not {action}")
            self._pause(f"process {idx} did not {action}")

    def _pause(self, problem):
        if time.monotonic() > self._deadline:
            for process in self.processes:
                process.send_signal(signal.SIGUSR1)
            time.sleep(0.5)
            self._fail(f"{problem} in time")
        time.sleep(_POLL_SECONDS)

    def _fail(self, problem):
        logs = (f"--- process {i} ---\n{self.output(i)}" for i in range(len(self.processes)))
        raise AssertionError("\n".join([problem, *logs]))


def index():
    """In a process of a job, its position in the job."""
    return int(os.environ["MOEWAY_TEST_PROCESS"])


def usage():
    """The resident bytes of this process, and the number of its open descriptors."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE"), len(os.listdir("/proc/self/fd"))


def free_port():
    """A TCP port that nothing listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def name_of(fn):
    """The module and the name by which a process of a job finds a top-level function."""
    module = Path(fn.__code__.co_filename).resolve().relative_to(TESTS).with_suffix("")
    return ".".join(module.parts), fn.__name__


def find(module, name):
    """The function that `name_of` has named."""
    return getattr(importlib.import_module(module), name)


@contextlib.contextmanager
def start(
    fn,
    *args,
    processes=2,
    devices=1,
    env=None,
    host=None,
    prefix=None,
    coordinator=None,
    distributed=True,
    timeout=240,
):
    """Starts `fn(*args)` in each process, yields the `Job`, and kills what is left of it.

    Args:
        devices: The CPU devices of each process.
        env: More environment variables, or a function from a process's index to them.
        host: A function from a process's index to the `namespaces.Namespace` that it runs in.
        prefix: A function from a process's index to a command such as `["unshare", "--pid"]`.
        coordinator: The "address:port" that process 0 listens on; by default, on loopback.
        distributed: False leaves `jax.distributed` out; a dict holds options for `initialize`.
        timeout: The seconds that the whole job may take.
    """
    options = None
    if distributed:
        coordinator = coordinator or f"127.0.0.1:{free_port()}"
        options = {
            "coordinator_address": coordinator,
            "coordinator_bind_address": coordinator,
            "num_processes": processes,
            "cluster_detection_method": "deactivate",
            **({} if distributed is True else distributed),
        }
    # gRPC would send the coordinator's traffic through a proxy.
    inherited = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}

    with tempfile.TemporaryDirectory(prefix="moeway-job-") as folder:
        job = Job(Path(folder), timeout)
        task = (*name_of(fn), args, devices, options)
        (job.folder / "task").write_bytes(pickle.dumps(task))
        try:
            for idx in range(processes):
                own = {"PYTHONPATH": python_path(), "MOEWAY_TEST_PROCESS": str(idx)}
                extra = env(idx) if callable(env) else env or {}
                variables, log = {**inherited, **own, **extra}, job.folder / f"{idx}.log"
                log.touch()
                if not prefix and zygote.can_serve(variables):
                    beside = host(idx).pid if host else None
                    process = zygote.start("support.launch", folder, variables, log, beside)
                    job.processes.append(process)
                    continue
                command = [
                    *(host(idx).prefix if host else []),
                    *(prefix(idx) if prefix else []),
                    *(sys.executable, "-u", "-m", "support.launch", folder),
                ]
                with log.open("wb") as output:
                    process = subprocess.Popen(
                        command,
                        env=variables,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                    )
                job.processes.append(process)
            yield job
        finally:
            for process in job.processes:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()


def run(fn, *args, **options):
    """Runs a job to its end, and returns each process's value. The options are those of `start`."""
    with start(fn, *args, **options) as job:
        return job.results()


def alone(fn, *args, **options):
    """Runs `fn(*args)` in one fresh process without `jax.distributed`, and returns its value."""
    return run(fn, *args, processes=1, distributed=False, **options)[0]


def _serve(folder):
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # A shell's background jobs inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    idx = index()
    module, name, args, devices, options = pickle.loads((folder / "task").read_bytes())

    import jax

    jax.config.update("jax_num_cpu_devices", devices)
    if options:
        jax.distributed.initialize(process_id=idx, **options)
    try:
        value = find(module, name)(*args)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:
        # A normal exit would wait for the other processes, which may be waiting for this one.
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    (folder / f"{idx}.part").write_bytes(pickle.dumps(value))
    (folder / f"{idx}.part").rename(folder / f"{idx}.result")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
