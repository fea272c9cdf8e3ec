"""A CPU as one more of verl's platforms. transformers' plain attention stands in for FlashAttention."""

import contextlib
import importlib
import types

import torch
from torch.distributed.fsdp import _init_utils
from transformers import PreTrainedModel

from tests.oracle.ranks import stand_ins

UNUSED = ("datasets", "PIL", "pandas")  # verl imports them for its data sets


def _zero(*args, **options):
    return 0


DEVICE = types.SimpleNamespace(
    is_available=lambda: False,
    get_device_name=lambda: "CPU",
    empty_cache=_zero,
    synchronize=_zero,
    memory_allocated=_zero,
    memory_reserved=_zero,
    mem_get_info=lambda: (0, 0),
)


@contextlib.contextmanager
def importing():
    """Inside, verl imports, and takes the CPU for its accelerator."""
    torch.set_num_threads(1)  # ranks are forked, which a started thread pool does not survive
    _init_utils._check_module_states_for_sync_module_states = _zero  # it takes any broadcast for NCCL's
    PreTrainedModel.set_use_kernels = _zero  # a newer transformers' hub kernels refuse the meta tensors of most ranks
    PreTrainedModel._check_and_adjust_attn_implementation = lambda *args, **options: "eager"
    from verl.plugin.platform.platform_cuda import PlatformCUDA
    from verl.plugin.platform.platform_manager import set_platform

    class Cpu(PlatformCUDA):
        device_name = "cpu"
        device_module = DEVICE

        def current_device(self):
            return torch.device("cpu")

    set_platform(Cpu())
    with stand_ins.mocked(*UNUSED):
        yield
    engine = importlib.import_module("verl.workers.engine.fsdp.transformer_impl")
    engine.load_fsdp_model_to_gpu = _zero
    engine.apply_monkey_patch = _zero  # it gives the models FlashAttention's packed sequences
