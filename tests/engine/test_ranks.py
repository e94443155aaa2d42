import os
import signal
import socket
import time
from functools import partial

import psutil
import pytest
import torch
from forking import start_forked_python
from helpers import (
    DEVICES,
    TINY,
    assert_same_weights,
    load_json,
    run_cli,
    run_python,
    write_coco,
)

from accurate_rcnn import UserError
from accurate_rcnn.config import find_config
from accurate_rcnn.engine.launch import Cluster, _run_in_processes, launch


def settings(data, output, steps=4):
    return [
        "DATASETS.TRAIN",
        f"{data}:train",
        "DATASETS.TEST",
        f"{data}:val",
        "OUTPUT_DIR",
        output,
        "SOLVER.MAX_ITER",
        steps,
        "MODEL.MASK_ON",
        True,
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_under_torchrun_end_with_equal_weights(trained, tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    write_coco(tmp_path / "train", 2, empty=[1])
    write_coco(tmp_path / "val", 3, seed=5)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    run = tmp_path / "run"
    run_python(
        *torchrun,
        "tests/engine/ranks.py",
        TINY,
        *settings(tmp_path, run),
        "MODEL.WEIGHTS",
        trained / "model_final.pth",
        "SOLVER.BASE_LR",
        1e-4,
        "MODEL.DEVICE",
        device,
    )
    assert_same_weights(run / "rank0.pt", run / "rank1.pt")
    counts = [torch.load(run / f"rank{rank}.pt")["counts"] for rank in range(2)]
    assert [sorted(step) for step in zip(*counts)] == [[0, 2]] * 4

    run_cli("evaluate", run, "--data", tmp_path, "--output", tmp_path / "alone")
    shared, alone = (
        load_json(directory / "evaluation.json")["bbox"]["AP"]
        for directory in (run, tmp_path / "alone")
    )
    assert 0 < shared == pytest.approx(alone, abs=0.5)


def test_two_machines(data, tmp_path):
    flags = [
        "--config-file",
        TINY,
        "--num-machines",
        2,
        "--dist-url",
        f"tcp://127.0.0.1:{free_port()}",
    ]
    parts = ["SOLVER.IMS_PER_BATCH", 4, "SOLVER.ACCUMULATE_STEPS", 2]
    machines = [
        start_forked_python(
            "train_net.py", *flags, "--machine-rank", rank, *settings(data, tmp_path), *parts
        )
        for rank in range(2)
    ]
    outputs = [machine.communicate(timeout=200)[0] for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], outputs
    assert load_json(tmp_path / "evaluation.json")["images"] == 8


@pytest.mark.parametrize("target", ["launcher", "rank"])
def test_num_gpus_ends_promptly_when_a_process_is_stopped(data, tmp_path, target):
    process = start_forked_python(
        "train_net.py",
        "--config-file",
        TINY,
        "--num-gpus",
        2,
        *settings(data, tmp_path, 10_000),
        "SOLVER.CHECKPOINT_PERIOD",
        2,
    )
    try:
        deadline = time.monotonic() + 100
        while not (tmp_path / "last_checkpoint").exists():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        if target == "launcher":
            process.terminate()
        else:
            max(psutil.Process(process.pid).children(), key=lambda child: child.pid).kill()
        output = process.communicate(timeout=60)[0]
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    expected = (143, "Stopped and saved") if target == "launcher" else (2, "Rank 1 was killed")
    assert process.returncode == expected[0] and expected[1] in output, output
    assert "Traceback" not in output


def test_several_processes_cannot_name_one_gpu():
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        launch(print, Cluster(num_gpus=2), "cuda:1")


@pytest.mark.parametrize(
    ("job", "error_class", "message"),
    [
        (partial(find_config, "absent"), UserError, "There is no config absent"),
        (partial(int, "x"), RuntimeError, "Traceback(?s:.*)invalid literal"),
    ],
)
def test_a_ranks_error_reaches_the_caller(job, error_class, message):
    with pytest.raises(error_class, match=message):
        _run_in_processes([job], imports_main=False)


def test_ranks_get_the_main_scripts_functions_if_it_has_a_guard(tmp_path):
    source = (
        "from accurate_rcnn.engine.launch import _run_in_processes\n"
        "def job(): print('In the rank.')\n"
        "if __name__ == '__main__': _run_in_processes([job], imports_main=True)\n"
    )
    (tmp_path / "script.py").write_text(source)
    assert run_python(tmp_path / "script.py").count("In the rank.") == 1
