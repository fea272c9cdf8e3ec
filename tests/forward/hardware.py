"""What the tests marked `gpu` have to run on. As a program it prints that, and fails if there is no GPU."""

import importlib.metadata
import os
import platform
import sys

import torch

from reshard import kernels

PRETEND = int(os.environ.get("PRETEND_GPUS") or 0)
GPUS = PRETEND or torch.cuda.device_count()
PACKAGES = ("torch", "transformers", "megatron-core", "triton", "transformer-engine", "ray")


def version(package):
    """The installed release, or None."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def main():
    if not GPUS:
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing ran. PRETEND_GPUS=1 rehearses without one.")
    if PRETEND:
        print(f"GPUs: {GPUS} pretend. This is a rehearsal on the CPU: no kernel of CUDA's or NCCL's runs.")
    else:
        print(f"GPUs: {GPUS} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}")
    print(f"Python {platform.python_version()}, with reshard's {kernels.NAME} kernels")
    for package in PACKAGES:
        print(f"{package}: {version(package) or 'not installed'}")


if __name__ == "__main__":
    main()
