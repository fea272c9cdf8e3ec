"""One function for each peer. It imports the peer, and returns the function that converts with it."""

import json
import os
import sys
import types
from collections import Counter
from pathlib import Path

import safetensors.torch
import torch

from tests.oracle.ranks.stand_ins import mocked


def swift():
    with mocked("triton"):
        from swift.megatron import megatron_export_main

    def convert(direction, hf, *paths):
        os.environ["LOCAL_WORLD_SIZE"] = "1"
        config = json.loads(Path(hf, "config.json").read_text())
        argv = ["--model", hf, "--model_type", config["model_type"], "--template", "default"]
        argv += ["--torch_dtype", "bfloat16", "--output_dir", paths[-1]]
        argv += ["--to_mcore", "true"] if direction == "import" else ["--to_hf", "true", "--mcore_model", paths[0]]
        if mtp := config.get("num_nextn_predict_layers"):
            argv += ["--mtp_num_layers", str(mtp)]
        megatron_export_main(argv)

    return convert


def mbridge():
    with mocked("triton"):
        from mbridge import AutoBridge
        from megatron.core import dist_checkpointing

    def convert(direction, hf, *paths):
        """mbridge leaves torch_dist to its user, so the save and the load are ours."""
        _start_megatron()
        peer = AutoBridge.from_pretrained(hf)
        peer.hf_config.rope_theta = peer.hf_config.rope_parameters["rope_theta"]  # where transformers 4 kept it
        peer.set_extra_args(use_cpu_initialization=True, perform_initialization=False)
        chunks = peer.get_model()
        model = getattr(chunks[0], "module", chunks[0])
        if direction == "import":
            peer.load_weights(chunks, hf, memory_efficient=True)
            os.makedirs(paths[0])
            dist_checkpointing.save(model.sharded_state_dict(), paths[0])
        else:
            folder = max(Path(paths[0]).glob("iter_*"), default=paths[0])
            loaded = dist_checkpointing.load(model.sharded_state_dict(), str(folder))  # with any common state
            model.load_state_dict({name: loaded[name] for name in model.state_dict() if name in loaded})
            peer.safetensor_io = peer._get_safetensor_io(hf)  # only load_weights sets it
            peer.save_weights(chunks, paths[1], memory_efficient=True)

    return convert


def bridge():
    with mocked("triton", "modelopt", "diffusers"):
        from megatron.core.tensor_parallel import layers

        layers._grad_accum_fusion_available = True  # an Apex kernel, which only a backward pass calls
        import megatron.bridge.training.model_load_save
        import megatron.bridge.training.post_training.checkpointing  # noqa: F401
        from megatron.bridge import AutoBridge

    def convert(direction, hf, *paths):
        _start_megatron()
        sys.modules["modelopt.torch.quantization.utils"] = types.SimpleNamespace(is_quantized=lambda model: False)
        if direction == "import":
            AutoBridge.import_ckpt(hf, paths[0], torch_dtype=torch.bfloat16)
        elif direction == "export":
            AutoBridge.from_hf_pretrained(hf).export_ckpt(*paths, show_progress=False)
        else:
            peer = AutoBridge.from_hf_pretrained(hf)
            peer.save_hf_pretrained(_bridge_training_load(peer, paths[0]), paths[1], show_progress=False)

    return convert


def _bridge_training_load(peer, checkpoint):
    """The model as a fine-tuning job gets it: built from the Hugging Face config, then `pretrained_checkpoint`."""
    from megatron.bridge.training import config as sections
    from megatron.bridge.training.checkpointing import load_checkpoint
    from megatron.bridge.training.state import GlobalState
    from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator

    from tests.oracle.ranks import weights

    provider = peer.to_megatron_provider(load_weights=False)
    provider.finalize()
    chunks = provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
    weights.poison(chunks)
    state = GlobalState()
    state.cfg = sections.ConfigContainer(
        model=provider,
        checkpoint=sections.CheckpointConfig(pretrained_checkpoint=checkpoint),
        train=sections.TrainingConfig(micro_batch_size=1, global_batch_size=1, train_iters=1),
        optimizer=sections.OptimizerConfig(),
        scheduler=sections.SchedulerConfig(),
        logger=sections.LoggerConfig(),
        tokenizer=sections.TokenizerConfig(),
        dataset=None,
    )
    init_num_microbatches_calculator(rank=0, global_batch_size=1, micro_batch_size=1, data_parallel_size=1)
    load_checkpoint(state, chunks, None, None)
    weights.assert_overwritten(chunks)
    return chunks


def unshare_on_save():
    """From a GPU, each exported tensor is a copy. Here MTP's embedding is shared, which safetensors refuses."""
    save = safetensors.torch.save_file

    def save_file(tensors, *args, **kwargs):
        holders = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
        copies = {k: v.clone() for k, v in tensors.items() if holders[v.untyped_storage().data_ptr()] > 1}
        save({**tensors, **copies}, *args, **kwargs)

    safetensors.torch.save_file = save_file


def _start_megatron():
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
