"""Find the weights that an adapter's keys are of, in the language model or in its tower."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.inventory import Inventory
from reshard.containers import dcp
from reshard.families import fields
from reshard.formats.megatron.args.hybrid import as_gpt
from reshard.formats.megatron.keys import is_hybrid
from reshard.formats.megatron.lora import as_param, factor_key
from reshard.formats.megatron.params import Param, Params
from reshard.formats.megatron.torch_dist.chunks import Mapper, Placement
from reshard.formats.megatron.torch_dist.weight_shards import WeightShards
from reshard.formats.megatron.towers import qwen_vit
from reshard.formats.megatron.towers.base import TowerParam
from reshard.formats.megatron.towers.tower import Tower
from reshard.loaders import BRIDGE, Build
from reshard.vision import WholeTower

SAVED_WHOLE = ".modules_to_save.default."  # in the keys of a module that ms-swift trains a copy of


class AdapterMapper:
    """Puts the pieces of an adapter's tensors in an inventory, for one build of the base."""

    def __init__(self, params: Params, inventory: Inventory, args: Mapping[str, Any]) -> None:
        self.params = params
        self._args = args
        self._mapper = Mapper(params, inventory, WeightShards(args))
        self._tower = Tower(params)
        self._in_sections: dict[Param, Param] = {}  # the weights that have no key as a whole, by their first sections
        for _, site in params.sites():
            self._in_sections |= {param.apart[0]: param for param in site.module.params if param.keys_apart}

    def knows(self, key: str, tensor: dcp.Chunked) -> bool:
        return self._weight(key, tensor) is not None

    def add(self, key: str, tensor: dcp.Chunked) -> bool:
        """Add a factor, or a tensor that is saved whole. False if the model has no place for it."""
        weight = self._weight(key, tensor)
        if weight is None:
            return False
        factor = factor_key(key)
        if factor is None:
            self._mapper.add_chunks(key, tensor, weight)
            return True
        param = as_param(factor, tensor, weight.param, self._args)
        if param is None:
            return False
        for placement in _served_by(weight._replace(param=param), tensor):
            self._mapper.add_chunks(key, tensor, placement)
        return True

    def _weight(self, key: str, tensor: dcp.Chunked) -> Placement | None:
        """The weight that a tensor adapts, or takes the place of."""
        factor = factor_key(key)
        if factor is None:
            return self._by_key(key.replace(SAVED_WHOLE, "."), tensor)
        return self._by_key(factor.weight, tensor) or self._by_first_section(factor.weight, tensor)

    def _by_key(self, key: str, tensor: dcp.Chunked) -> Placement | None:
        if of_the_tower := self._in_tower(key):
            return Placement(of_the_tower.param, of_the_tower.prefix, of_the_tower.axes)
        return self._mapper.placement(key, tensor)

    def _in_tower(self, key: str) -> TowerParam | None:
        vision = self.params.arch.vision
        if isinstance(vision, WholeTower):
            return self._tower.find(key) or qwen_vit.deepstack_matrix(vision, key)
        return self._tower.find(key)

    def _by_first_section(self, key: str, tensor: dcp.Chunked) -> Placement | None:
        """A factor can have one key where its weight has one for each section."""
        for section, whole in self._in_sections.items():
            placement = self._mapper.placement(key + section.sections[0].key_suffix, tensor)
            if placement and placement.param is section:
                return placement._replace(param=whole)
        return None


def _served_by(factor: Placement, tensor: dcp.Chunked) -> Iterator[Placement]:
    """A factor of the experts that is saved with no axis for them is that of every one."""
    is_shared = factor.prefix.endswith("experts.{}.") and len(tensor.shape) == len(factor.axes) + 1
    if not is_shared:
        yield factor
        return
    *axes, experts = factor.axes
    for expert in range(experts):
        yield factor._replace(prefix=f"{factor.prefix.removesuffix('{}.')}{expert}.", axes=tuple(axes))


def mapper_for(
    model: Description, loader: str, tensors: Mapping[str, dcp.Chunked], inventory: Inventory, args: Mapping[str, Any]
) -> AdapterMapper:
    """The mapper of the model that the adapter was trained on.

    A GPTModel and a HybridModel number their layers differently, and a loader's releases have built some families as
    either. The keys decide. Where both fit, the run's settings do, and without those the loader's own build.
    """
    builds = model.family.builds
    build = next((build for build in builds if build.loader == loader), Build(loader))
    arch = model.arch
    if loader == BRIDGE and isinstance(arch.vision, WholeTower) and qwen_vit.has_form(arch.vision):
        # Bridge builds any such tower of Megatron's layers, also in a family whose whole saves are not read from it.
        heads = fields.count(model.config["vision_config"], "num_heads", default=16)
        arch = dataclasses.replace(arch, vision=dataclasses.replace(arch.vision, heads=heads))
        build = build._replace(tower="qwen_vit")
    if is_hybrid(tensors, as_gpt(dict(args))):
        build = build._replace(hybrid=True)
    elif args.get("num_layers") and not all(other.hybrid for other in builds):
        build = build._replace(hybrid=False)
    likely = AdapterMapper(Params(arch, build), inventory, args)
    if _knows_all(likely, tensors) or not any(other.hybrid for other in builds):
        return likely
    other = AdapterMapper(Params(arch, build._replace(hybrid=not build.hybrid)), inventory, args)
    return other if _knows_all(other, tensors) else likely


def _knows_all(mapper: AdapterMapper, tensors: Mapping[str, dcp.Chunked]) -> bool:
    return all(mapper.knows(key, tensor) for key, tensor in tensors.items())
