"""Starts jobs of real processes that communicate over the loopback interface."""

import contextlib
import socket
import subprocess
import time

from tests.tiny import make_process_arguments


@contextlib.contextmanager
def start_job(*arguments, processes, devices=1, started=None, timeout=300):
    """Yields the running processes, and kills the remaining ones on exit. `started` limits how many are started."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(started or processes):
            options = make_process_arguments(*arguments, devices=devices)
            variables = {"COORDINATOR": address, "PROCESSES": processes, "PROCESS": index, "TIMEOUT": timeout}
            options["env"] |= {f"JBOXSEG_{name}": str(value) for name, value in variables.items() if processes > 1}
            worker = subprocess.Popen(**options, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


def wait_for_exit(workers):
    """Returns the exit status of each process, and their concatenated stderr."""
    stderr = "".join(worker.communicate(timeout=400)[1] for worker in workers)
    return [worker.returncode for worker in workers], stderr


def wait_for_rows(workers, workdir, row_count):
    log_path = workdir / "metrics.jsonl"
    while not (log_path.exists() and log_path.read_text().count("\n") >= row_count):
        assert all(worker.poll() is None for worker in workers), wait_for_exit(workers)
        time.sleep(0.02)
