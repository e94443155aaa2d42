"""Compile each kernel for the GPU architecture in argv, with the arguments of real launches."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from accurate_rcnn.backends import load_backend
from accurate_rcnn.backends.conv import ConvShape
from accurate_rcnn.backends.sampler import RoIs

POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.bool: "*u1",
}


def compile_launch(kernel, *arguments, grid, warmup, **options):
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTER_TYPES[value.dtype]
            attributes[index,] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
    print(kernel.__name__, len(compiled.asm["cubin"]))


def launch_kernels(dtype):
    backend, index = load_backend("triton"), torch.zeros(2, dtype=torch.long)
    x = torch.randn(2, 256, 4, 4, dtype=dtype, requires_grad=True)
    weight, shape = torch.randn(256, 256, 1, 1), ConvShape((1, 1), (0, 0), (1, 1), 1)
    with torch.autocast("cpu", dtype):
        weight, bias = backend.fold_norm(weight, None, torch.nn.BatchNorm2d(256))
    convolved = backend.convolve(x, weight, bias, x, shape, True)
    backend.max_pool(x.detach())
    cleared = backend.clear_margin(convolved, torch.ones(2, 2, dtype=torch.long), 4)

    boxes = torch.rand(2, 2000, 4)
    backend.find_overlaps(boxes, index, boxes, 0.5, 0.3)
    backend.select_by_nms(boxes[None], boxes[None, ..., 0], 0.5, 0.5, 10)
    sampler, rois = backend.sampler_class([cleared]), RoIs(boxes[:, 0], index, index)
    shift = torch.zeros(2, 2, 14, 14, requires_grad=True)
    pooled = sampler.pool(rois, (7, 7), (2, 2), shift) + sampler.pool_adaptively(rois, (7, 7))
    pooled.sum().backward()


if __name__ == "__main__":
    triton.JITFunction.run = compile_launch
    launch_kernels(getattr(torch, sys.argv[2]))
