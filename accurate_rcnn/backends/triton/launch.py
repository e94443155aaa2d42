from typing import Any

import torch


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    """Run `kernel` on the device of its first argument, which is a tensor."""
    with torch.cuda.device_of(arguments[0]):
        # A fused multiply-add rounds differently from torch, which would change ties in IoU.
        kernel[grid](*arguments, enable_fp_fusion=False)
