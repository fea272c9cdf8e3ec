"""Stand-ins for what needs a GPU, so that the frameworks' own Python can build, save and load a model.

Transformer Engine's constructors, state dicts and extra state are its own. Its layers' kernels raise.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import multiprocessing
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from reshard.forward.rank import cpu
from tests.oracle.ranks import adam_kernels

GPU = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132, total_memory=80 << 30, name="stand-in")
ANSWERS = {"get_cudnn_version": 91200, "get_cublasLt_version": 120800, "get_num_cublas_streams": 4}
KERNELS = dict(adam_kernels.KERNELS)  # by name, those that are written in torch. tests/forward/pretend adds more
OPTIONAL = ("triton.backends",)  # Megatron does without it, but would inspect a mock


def install():
    """Prepare for Megatron, with Transformer Engine if it is on the path. Says whether it is."""
    torch.set_num_threads(1)  # ranks are forked, which a started thread pool does not survive
    engine = importlib.util.find_spec("transformer_engine")
    cpu.install(transformer_engine=engine is not None)
    if engine:
        import_transformer_engine(Path(engine.origin).parent)
    return engine is not None


@contextlib.contextmanager
def mocked(*packages):
    """Inside, those of the packages that are not installed import as mocks."""
    finder = _Mocks({name for name in packages if name not in sys.modules and not importlib.util.find_spec(name)})
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.partition(".")[0] in finder.packages]:
            del sys.modules[name]


def save_helpers():
    """0.16's save hangs without psutil, which only feeds its log, and spawns a queue that imports everything again."""
    if writer := sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async"):
        writer._process_memory = lambda: 0
        writer._results_queue = multiprocessing.get_context("fork").Manager().Queue()


def grouped_gemm():
    """The one kernel that GroupedMLP takes from the grouped_gemm package: a matrix product for each expert."""
    from megatron.core.transformer.moe import grouped_gemm_util

    def gmm(tokens, matrices, counts, trans_b):
        assert not trans_b
        return torch.cat([part @ matrix for part, matrix in zip(tokens.split(counts.tolist()), matrices, strict=True)])

    grouped_gemm_util.ops = types.SimpleNamespace(gmm=gmm)
    grouped_gemm_util.grouped_gemm = grouped_gemm_util


def host_memory():
    """The offloading optimizer tells host from device by `is_cuda`. To it, all but pinned tensors are on a GPU."""

    def pin_memory(tensor):
        tensor.pinned = True
        return tensor

    def is_cuda(tensor):
        asks = sys._getframe(1).f_globals["__name__"].endswith(".hybrid_optimizer")
        return asks and not hasattr(tensor, "pinned")

    empty = torch.empty
    torch.empty = lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)
    torch.Tensor.pin_memory = pin_memory
    torch.Tensor.is_cuda = property(is_cuda)


def local_layers():
    """Where Transformer Engine is installed, the local spec still takes its final norm and router's product from it."""
    from megatron.core.transformer import torch_norm, transformer_block
    from megatron.core.transformer.moe import moe_utils

    transformer_block.LayerNormImpl = torch_norm.WrappedTorchNorm
    moe_utils.te_general_gemm = None


class _Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        wanted = name.partition(".")[0] in self.packages and not name.startswith(OPTIONAL)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if wanted else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __spec__=spec, __path__=[], __version__="3.0.0")

    def exec_module(self, module):
        pass


class _Enum(type):
    """A class or enum of the compiled extension, whose members appear when they are first named."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        cls.__members__[name] = member = cls(len(cls.__members__))
        setattr(cls, name, member)
        return member


@functools.cache
def _compiled(name):
    if name == "__all__":
        norms = ["layernorm_fwd", "layernorm_bwd", "rmsnorm_bwd"]
        return [*ANSWERS, *KERNELS, *norms, "FP8TensorMeta", "DType", "FP8FwdTensors", "FP8BwdTensors"]
    if name in KERNELS:
        return KERNELS[name]
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        if name in ANSWERS:
            return ANSWERS[name]
        raise NotImplementedError(f"transformer_engine_torch.{name} is compiled code and needs a GPU")

    return _Enum(name, (int,), {"__members__": {}}) if name[0].isupper() else kernel


def import_transformer_engine(root):
    os.environ["NVTE_TORCH_COMPILE"] = "0"
    # Only Transformer Engine is told of a GPU: torch would try to use it.
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"].startswith("transformer_engine")
    torch.cuda.get_device_properties = lambda *args: GPU
    torch.cuda.get_device_capability = lambda *args: (GPU.major, GPU.minor)
    spec = importlib.util.spec_from_file_location("transformer_engine.common", root / "common/__init__.py")
    common = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, NVTE_PROJECT_BUILDING="1"):  # its own switch for loading no libraries
        spec.loader.exec_module(common)
    common.load_framework_extension = lambda framework: None
    extension = types.ModuleType("transformer_engine_torch")
    extension.__getattr__ = _compiled
    sys.modules.update({common.__name__: common, extension.__name__: extension, "transformer_engine.jax": None})
    with mocked("triton", "onnx", "onnxscript", "nvdlfw_inspect"):
        import transformer_engine.pytorch  # noqa: F401
    sys.modules["transformer_engine"].common = common
