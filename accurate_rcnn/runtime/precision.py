"""The dtype that `MODEL.PRECISION` selects on each device."""

import ctypes
import platform

import torch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of convolutions and matrix products for `precision` on `device`."""
    if precision in _DTYPES:
        return _DTYPES[precision]
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        return {8: torch.bfloat16, 7: torch.float16}.get(min(major_version, 8), torch.float32)
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bf16() else torch.float32


def cpu_has_bf16() -> bool:
    # oneDNN also emulates bf16 on plain AVX-512, more slowly than it runs fp32.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cpu_has_int8() -> bool:
    """Return whether oneDNN has fast int8 kernels for this CPU. On Arm, torch's are not."""
    return torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()


def cpu_has_vnni() -> bool:
    """With VNNI, int8 is four times as fast as fp32. Without it, twice."""
    return torch.cpu._is_vnni_supported()


def configure_allocator() -> None:
    """Have glibc reuse freed memory. By default each large tensor is fresh pages from the kernel,
    and on a CPU faulting them in takes as long as the convolutions."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)
