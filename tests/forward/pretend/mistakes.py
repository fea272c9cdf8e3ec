"""Changes to a rank's own code or hardware. They last until the ranks are stopped, as a failure does."""

import torch

from tests.forward.pretend.gpu import State


def plant(rank, name, *args):
    globals()[name](rank, *args)


def reference_left_on_the_host(rank):
    from reshard.forward.rank import tap

    tap.from_numpy = lambda values, like: torch.tensor(values).to(like.dtype)


def numpy_of_a_gpu_tensor(rank):
    from reshard.forward.rank import tap

    tap.to_numpy = lambda tensor: tensor.reshape(-1, tensor.shape[-1]).float().numpy()


def collective_on_the_host(rank):
    reduce = torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda tensor, *args, **kwargs: reduce(tensor.cpu(), *args, **kwargs)


def every_rank_on_the_first_gpu(rank):
    rank._device = torch.device("cuda:0")


def full_gpu(rank):
    from reshard.forward.rank.supply import Supply

    def weights(supply, load):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")

    Supply.weights = weights


def free_memory(rank, gpu, host):
    from reshard.forward.rank import rank as module

    State.free, module.free_memory = gpu, lambda: host


def room_for_experts(rank, most):
    from megatron.core.transformer.moe.experts import SequentialMLP

    build_all = SequentialMLP.__init__

    def build(self, count, *args, **kwargs):
        assert count <= most, f"{count} experts were built"
        build_all(self, count, *args, **kwargs)

    SequentialMLP.__init__ = build


def deepstack_a_layer_late(rank):
    from reshard.forward.rank.vision.mcore import MegatronVisionRunner

    layer = MegatronVisionRunner.layer

    def late(runner, number, hidden, tap):
        features = tap.features
        tap.features = (0 * features[0], *features)
        output = layer(runner, number, hidden, tap)
        tap.features = features
        return output

    MegatronVisionRunner.layer = late
