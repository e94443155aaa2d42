"""Build the project's environment, with any Python that has pip.

conda-forge supplies the interpreter that `.python-version` names and Detectron2, which is not on
PyPI. Every other library comes from PyPI.

Usage: create_env.py PREFIX
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHANNELS = ["conda-forge"]
# opencv-python links to these, and servers often lack them.
SYSTEM_LIBRARIES = ["libgl", "libglib", "libxcb"]
# Only its Python files are used, which are the same in every build.
DETECTRON2 = "detectron2 ==0.6 cpu_py312*"


def run_pip(python: str | Path, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)


async def install_conda_packages(prefix: Path, scratch_directory: Path) -> None:
    """Install Python in `prefix`, and Detectron2 alone in `scratch_directory`."""
    run_pip(sys.executable, "--target", scratch_directory, "py-rattler")
    sys.path.insert(0, str(scratch_directory))
    import rattler

    version = (ROOT / ".python-version").read_text().strip()
    specs = [f"python {version}.* *_cp{version.replace('.', '')}", "pip", *SYSTEM_LIBRARIES]
    if not shutil.which("gcc"):
        specs.append("gcc")  # Triton compiles its kernel launcher at run time
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(CHANNELS, specs, virtual_packages=virtual_packages)
    await rattler.install(records, target_prefix=prefix, show_progress=False)

    records = await rattler.solve(CHANNELS, [DETECTRON2], virtual_packages=virtual_packages)
    records = [record for record in records if record.name.normalized == "detectron2"]
    await rattler.install(records, target_prefix=scratch_directory / "conda", show_progress=False)


def main() -> None:
    prefix = Path(sys.argv[1]).resolve()
    print(f"Building {prefix}", flush=True)
    if (prefix / "conda-meta").is_dir():
        shutil.rmtree(prefix)  # pip would keep the versions that an earlier build installed
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(install_conda_packages(prefix, Path(directory)))
        site_packages = next(prefix.glob("lib/python3.*/site-packages"))
        shutil.copytree(
            next(Path(directory).glob("conda/lib/python3.*/site-packages/detectron2")),
            site_packages / "detectron2",
            ignore=shutil.ignore_patterns("*.so", "__pycache__"),
        )
    shutil.copy(ROOT / "tools" / "detectron2_compat.py", site_packages)
    (site_packages / "detectron2_compat.pth").write_text("import detectron2_compat\n")
    run_pip(prefix / "bin" / "python", "--editable", f"{ROOT}[dev,environment]")


if __name__ == "__main__":
    main()
