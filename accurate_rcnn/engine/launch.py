"""Start one process for each GPU, or several on a CPU; or join those that torchrun started."""

import gc
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from detectron2.utils import comm

from ..errors import UserError
from ..plugins import import_plugins, list_plugin_names
from .interrupts import handle_stop_signals

# Detectron2's. With NCCL's own ten minutes, ranks would abort while the first one scores COCO.
_TIMEOUT = timedelta(minutes=30)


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
    _spawn_ranks(
        local_size,
        (main, on_cuda, url, cluster.machine_rank * local_size, local_size, cluster.world_size),
        cluster.imports_main,
    )


def _spawn_ranks(count: int, arguments: tuple[Any, ...], imports_main: bool) -> None:
    messages = multiprocessing.get_context("spawn").Queue()
    # multiprocessing finds the script through these attributes, and has no option to skip it.
    hide_main = patch.multiple(sys.modules["__main__"], create=True, __file__=None, __spec__=None)
    with nullcontext() if imports_main else hide_main:
        ranks = torch.multiprocessing.spawn(
            _run_worker, (messages, list_plugin_names(), *arguments), count, join=False
        )

    def forward_signal(number: int, _frame: Any) -> None:
        for pid in ranks.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    try:
        with handle_stop_signals(forward_signal):
            while not ranks.join(grace_period=10):
                pass
    except (
        torch.multiprocessing.ProcessExitedException,
        torch.multiprocessing.ProcessRaisedException,
    ) as error:
        if not messages.empty():
            raise UserError(messages.get()) from None
        codes = [process.exitcode or 0 for process in ranks.processes]
        if -9 in codes:
            message = (
                f"Rank {codes.index(-9)} was killed, perhaps for lack of memory. "
                "Add --resume to continue."
            )
            raise UserError(message) from None
        if max(codes) > 128:
            raise SystemExit(max(codes)) from None
        raise error


def _run_worker(
    local_rank: int,
    messages: Any,
    plugin_names: list[str],
    main: Callable[[], Any],
    on_cuda: bool,
    url: str,
    first_rank: int,
    local_size: int,
    world_size: int,
) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // local_size, 1))
    try:
        import_plugins(plugin_names)
        _run_rank(main, on_cuda, url, first_rank + local_rank, local_size, world_size)
    except UserError as error:
        messages.put(str(error))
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
    # No rank leaves while the first still works. That wait is on gloo: NCCL would time out.
    comm.all_gather(None)
    comm.synchronize()
    # A group that outlives the interpreter aborts it: gloo's threads then ask for the GIL.
    comm._LOCAL_PROCESS_GROUP = None
    comm._get_global_gloo_group.cache_clear()
    gc.collect()
    dist.destroy_process_group()
