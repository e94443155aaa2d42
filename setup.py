from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
CONFIG_PACKAGES = [
    ".".join(["accurate_rcnn", *folder.relative_to(HERE).parts])
    for folder in sorted({path.parent for path in HERE.glob("configs/**/*.yaml")})
]

setup(
    name="accurate-rcnn",
    version="0.4.0",
    description="Faster and Mask R-CNN with an EIoU matcher, a deformable FPN and an FRM pooler",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.12",
    packages=find_packages(include=["accurate_rcnn*"]) + CONFIG_PACKAGES,
    package_dir={"accurate_rcnn.configs": "configs"},
    package_data={"": ["*.yaml", "*.jinja"]},
    # Detectron2 is not on PyPI, and torch and torchvision must be the builds that it was made for.
    install_requires=[
        "av",
        "contourpy",
        "faster-coco-eval>=1.7",
        "filelock",
        "huggingface_hub",
        "jinja2",
        "lxml",
        "matplotlib",
        "numpy",
        "onnx",
        "onnxruntime",
        "onnxscript",
        "pillow>=11",
        "pycocotools",
        "pyyaml",
        "safetensors",
        "scipy",
        "shapely",
        "tabulate",
        "tensorboard",
        "timm",
        "tqdm",
    ],
    extras_require={
        "dev": [
            "import-linter",
            "ipykernel",
            "mypy",
            "nbclient",
            "openvino",
            "psutil",
            "pytest",
            "pytest-xdist",
            "ruff",
            "supervision",
            "types-PyYAML",
            "types-tabulate",
        ],
        # What Detectron2 needs beyond the above, for `make env`, which installs only its files.
        "environment": [
            "cloudpickle",
            "fvcore",
            "hydra-core",
            "opencv-python",
            "torch",
            "torchvision",
            "triton",
        ],
    },
    entry_points={"console_scripts": ["accurate-rcnn = accurate_rcnn.cli:main"]},
)
