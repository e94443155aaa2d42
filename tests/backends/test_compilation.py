import re

import pytest
from helpers import ROOT, run_python


@pytest.mark.parametrize(("architecture", "dtype"), [(75, "float16"), (90, "bfloat16")])
def test_every_kernel_compiles(monkeypatch, cache, architecture, dtype):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    # The cache's keys include each kernel's source and Triton's version.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache.mkdir("triton")))
    output = run_python("tests/backends/compile_kernels.py", architecture, dtype)
    sources = (path.read_text() for path in ROOT.glob("accurate_rcnn/backends/triton/*.py"))
    expected = set(
        re.findall(r"^@triton.jit.*\ndef (\w+_kernel)\(", "".join(sources), re.MULTILINE)
    )
    assert set(re.findall(r"^(\w+_kernel) [1-9]", output, re.MULTILINE)) == expected != set()
