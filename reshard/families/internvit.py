"""InternViT, 6B and 300M, under transformers' names and under OpenGVLab's."""

import dataclasses
from collections import ChainMap
from typing import Any

from reshard.families import fields
from reshard.families.family import Config, Family, Field, Fused, Names, Prefixes
from reshard.model import Arch
from reshard.vision import Vit

# Keys with no layer number are the tower's own, and the projector's.
NATIVE_NAMES: Names = {
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "patch": "embeddings.patch_embeddings.projection.weight",
    "attn_norm": "encoder.layer.{}.layernorm_before.weight",
    **{f"attn.{x}": f"encoder.layer.{{}}.attention.{x}_proj.weight" for x in "qkv"},
    **{f"attn.{x}_norm": f"encoder.layer.{{}}.attention.{x}_norm.weight" for x in "qk"},
    "attn.out": "encoder.layer.{}.attention.projection_layer.weight",
    "attn_scale": "encoder.layer.{}.lambda_1",
    "mlp_norm": "encoder.layer.{}.layernorm_after.weight",
    "mlp.up": "encoder.layer.{}.mlp.fc1.weight",
    "mlp.down": "encoder.layer.{}.mlp.fc2.weight",
    "mlp_scale": "encoder.layer.{}.lambda_2",
    "norm": "layer_norm.weight",
    "up": "linear_1.weight",
    "down": "linear_2.weight",
}
REMOTE_NAMES: Names = {
    "class_token": "embeddings.class_embedding",
    "positions": "embeddings.position_embedding",
    "patch": "embeddings.patch_embedding.weight",
    "attn_norm": "encoder.layers.{}.norm1.weight",
    **{f"attn.{x}": Fused("encoder.layers.{}.attn.qkv.weight", ("q", "k", "v")) for x in "qkv"},
    **{f"attn.{x}_norm": f"encoder.layers.{{}}.attn.{x}_norm.weight" for x in "qk"},
    "attn.out": "encoder.layers.{}.attn.proj.weight",
    "attn_scale": "encoder.layers.{}.ls1",
    "mlp_norm": "encoder.layers.{}.norm2.weight",
    "mlp.up": "encoder.layers.{}.mlp.fc1.weight",
    "mlp.down": "encoder.layers.{}.mlp.fc2.weight",
    "mlp_scale": "encoder.layers.{}.ls2",
    "norm": "0.weight",
    "up": "1.weight",
    "down": "3.weight",
}


def tower(bias_key: str, norm_key: str, defaults: Config) -> Field:
    """The two configs differ in the names of two switches, and in their defaults."""

    def read(given: Config, _: Config) -> Config:
        usual = {"num_channels": 3, "patch_size": 14, "layer_norm_eps": 1e-6, "hidden_act": "gelu", **defaults}
        config = ChainMap(given, usual)  # type: ignore[arg-type]
        layers = fields.count(config, "num_hidden_layers", most=fields.MAX_COUNT["layers"])
        hidden = fields.count(config, "hidden_size")
        heads = fields.count(config, "num_attention_heads")
        ffn = fields.count(config, "intermediate_size")
        if heads > fields.MAX_COUNT["heads"] or hidden % heads or config["norm_type"] not in ("layer_norm", "rms_norm"):
            raise ValueError("the tower's heads do not divide its width, or its norm_type is unknown")
        vit = Vit(
            layers,
            hidden,
            heads,
            ffn,
            image=_pair(config, "image_size"),
            patch=_pair(config, "patch_size"),
            channels=fields.count(config, "num_channels"),
            qkv_bias=bool(config[bias_key]),
            qk_norm=bool(config[norm_key]),
            norm_bias=config["norm_type"] == "layer_norm",
            norm_eps=float(config["layer_norm_eps"]),
            activation=config["hidden_act"],
        )
        return {"vision": vit}

    def write(arch: Arch) -> Config:
        vit = arch.vision
        if not isinstance(vit, Vit):
            return {}
        return {
            "num_hidden_layers": vit.layers,
            "hidden_size": vit.hidden,
            "num_attention_heads": vit.heads,
            "image_size": list(vit.image),
            "patch_size": list(vit.patch),
            "num_channels": vit.channels,
            "norm_type": "layer_norm" if vit.norm_bias else "rms_norm",
            "layer_norm_eps": vit.norm_eps,
            "intermediate_size": vit.ffn,
            "hidden_act": vit.activation,
            bias_key: vit.qkv_bias,
            norm_key: vit.qk_norm,
        }

    return Field(read, write)


def _pair(config: Config, name: str) -> tuple[int, int]:
    value: Any = config[name]
    height, width = value if isinstance(value, list) else (value, value)
    return fields.count({name: height}, name), fields.count({name: width}, name)


NATIVE_TOWER = (
    tower(
        "attention_bias",
        "use_qk_norm",
        {"image_size": 448, "attention_bias": False, "use_qk_norm": False, "norm_type": "layer_norm"},
    ),
    fields.only("use_mean_pooling", True),  # otherwise there is a final norm, which Megatron's tower lacks
    fields.only("use_mask_token", False),
    fields.only("use_absolute_position_embeddings", True),
)
REMOTE_TOWER = (
    tower(
        "qkv_bias",
        "qk_normalization",
        {"image_size": 224, "qkv_bias": False, "qk_normalization": True, "norm_type": "rms_norm"},
    ),
    # Some releases size experts in the tower, and leave use_moe off.
    fields.ignored("num_experts", "num_routed_experts", "num_shared_experts", "capacity_factor"),
    fields.ignored("moe_intermediate_size", "shared_expert_intermediate_size"),
)
_NO_LANGUAGE = fields.fixed(layers=0, hidden=0, heads=0, kv_heads=0, head_dim=0, ffn=0, vocab=0, max_positions=0)

INTERNVIT = Family(
    "internvl_vision",
    "InternVLVisionModel",
    fields=(_NO_LANGUAGE, *NATIVE_TOWER),
    names={},
    tower_names=(NATIVE_NAMES, REMOTE_NAMES),
    prefixes=(Prefixes(),),
)
INTERNVIT_REMOTE = dataclasses.replace(
    INTERNVIT,
    model_type="intern_vit_6b",
    architecture="InternVisionModel",
    fields=(_NO_LANGUAGE, *REMOTE_TOWER),
    tower_names=(REMOTE_NAMES, NATIVE_NAMES),
)
