"""Start one process for each GPU, or several on a CPU; or join those that torchrun started."""

import gc
import math
import multiprocessing.spawn
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from ..errors import UserError
from ..plugins import import_plugins, list_plugin_names
from .interrupts import handle_stop_signals

# Detectron2's. With NCCL's own ten minutes, ranks would abort while the first one scores COCO.
_TIMEOUT = timedelta(minutes=30)
# After one rank fails, the others have this long to save a checkpoint.
_GRACE_SECONDS = 20
_RANK_PROCESS_NAME = "accurate-rcnn rank"
# `multiprocessing` starts a process like this, but always imports the main script in it.
_RANK_PROGRAM = """
import sys
from multiprocessing import connection, spawn
channel = connection.Connection(int(sys.argv[1]))
spawn.prepare(channel.recv())
channel.recv()(channel)
"""


@dataclass
class Cluster:
    """Detectron2's flags. On a CPU, `num_gpus` is the number of processes."""

    num_gpus: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"
    # Whether each rank imports the main script, for its classes. That needs a `__main__` guard.
    imports_main: bool = True

    @property
    def under_torchrun(self) -> bool:
        return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ

    @property
    def world_size(self) -> int:
        if self.under_torchrun:
            return int(os.environ["WORLD_SIZE"])
        return max(self.num_gpus, 1) * self.num_machines

    @property
    def is_first(self) -> bool:
        """Whether this process is, or will start, rank 0."""
        return int(os.environ["RANK"]) == 0 if self.under_torchrun else self.machine_rank == 0


def launch(main: Callable[[], Any], cluster: Cluster, device: str) -> None:
    """Run `main`, which must be picklable, on each of this machine's ranks."""
    on_cuda, local_size = device.startswith("cuda"), max(cluster.num_gpus, 1)
    if cluster.world_size == 1:
        main()
        return
    if on_cuda and device != "cuda":
        raise UserError(
            f"Every process would use {device}. Use the device cuda, and choose the GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    if cluster.under_torchrun:
        local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    if on_cuda and local_size > torch.cuda.device_count():
        raise UserError(
            f"{local_size} processes need as many GPUs; there are {torch.cuda.device_count()}."
        )
    if cluster.under_torchrun:
        _run_rank(main, on_cuda, "env://", int(os.environ["RANK"]), local_size, cluster.world_size)
        return

    url = cluster.dist_url
    if url == "auto":
        if cluster.num_machines > 1:
            raise UserError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    first_rank = cluster.machine_rank * local_size
    jobs = [
        partial(_run_rank, main, on_cuda, url, rank, local_size, cluster.world_size)
        for rank in range(first_rank, first_rank + local_size)
    ]
    _run_in_processes(jobs, cluster.imports_main)


def _run_in_processes(jobs: Sequence[Callable[[], None]], imports_main: bool) -> None:
    """Run each of `jobs` in a new process, forward stop signals to them, and raise their error."""
    if multiprocessing.current_process().name == _RANK_PROCESS_NAME:
        raise UserError('Each rank imports the script, so it needs `if __name__ == "__main__":`.')
    excluded_keys = ("authkey",) if imports_main else ("authkey", "init_main_")
    preparation = multiprocessing.spawn.get_preparation_data(_RANK_PROCESS_NAME)
    preparation = {k: value for k, value in preparation.items() if not k.startswith(excluded_keys)}
    processes, channels = zip(*(_start_process(preparation) for _ in jobs))

    def forward_signal(number: int, _frame: Any) -> None:
        for process in processes:
            process.send_signal(number)

    try:
        with handle_stop_signals(forward_signal):
            for channel, job in zip(channels, jobs):
                worker = partial(_run_worker, list_plugin_names(), pickle.dumps(job), len(jobs))
                with suppress(ConnectionError):  # the exit code reports it
                    channel.send(worker)
            codes = _wait_for_processes(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    errors = []
    for channel in channels:
        with channel, suppress(EOFError, ConnectionError):
            errors += [channel.recv()] if channel.poll() else []
    # One rank's failure also breaks the others' connections, so the likeliest cause comes first.
    if user_errors := [error for error in errors if isinstance(error, UserError)]:
        raise user_errors[0]
    if -signal.SIGKILL in codes:
        raise UserError(
            f"Rank {codes.index(-signal.SIGKILL)} was killed, perhaps for lack of memory. "
            "Add --resume to continue."
        )
    if max(codes) > 128:
        raise SystemExit(max(codes))
    if any(codes):
        raise RuntimeError("\n".join([f"The ranks' exit codes are {codes}.", *errors]))


def _start_process(preparation: dict[str, Any]) -> tuple[subprocess.Popen, Connection]:
    channel, child_channel = multiprocessing.Pipe()
    with child_channel:
        descriptor = child_channel.fileno()
        command = [sys.executable, "-c", _RANK_PROGRAM, str(descriptor)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[descriptor])
    channel.send(preparation)
    return process, channel


def _wait_for_processes(processes: Sequence[subprocess.Popen]) -> list[int]:
    """Return the exit codes, with 0 for a process that outlasts another's failure."""
    deadline = math.inf
    while None in (codes := [x.poll() for x in processes]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    return [code or 0 for code in codes]


def _run_worker(plugin_names: list[str], job: bytes, local_size: int, channel: Connection) -> None:
    """Run the pickled `job`, and send its UserError or its traceback through `channel`."""
    # As in `torch.multiprocessing.spawn`, the launcher's death interrupts the rank.
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGINT)  # type: ignore[attr-defined]
    torch.set_num_threads(max(torch.get_num_threads() // local_size, 1))
    try:
        import_plugins(plugin_names)
        pickle.loads(job)()
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except Exception as error:
        channel.send(error if isinstance(error, UserError) else traceback.format_exc())
        raise SystemExit(2) from None


def _run_rank(
    main: Callable[[], Any], on_cuda: bool, url: str, rank: int, local_size: int, world_size: int
) -> None:
    if on_cuda:
        torch.cuda.set_device(rank % local_size)
    dist.init_process_group(
        "nccl" if on_cuda else "gloo", url, timeout=_TIMEOUT, world_size=world_size, rank=rank
    )
    # Detectron2's own launcher sets this the same way; 0.6 has no function for it.
    comm._LOCAL_PROCESS_GROUP = dist.new_subgroups(local_size, timeout=_TIMEOUT)[0]
    main()
    # Wait for rank 0's report in `all_gather`, which uses gloo. NCCL would time out.
    comm.all_gather(None)
    comm.synchronize()
    # Destroy the groups now. At interpreter shutdown, gloo's threads acquire the GIL and abort.
    comm._LOCAL_PROCESS_GROUP = None
    comm._get_global_gloo_group.cache_clear()
    gc.collect()
    dist.destroy_process_group()
