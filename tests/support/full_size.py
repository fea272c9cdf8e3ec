"""Plan a model at its real size, from a config alone."""

import json

import torch
import transformers

import reshard


def assert_plans(config, folder, **options):
    """It has transformers' count of parameters, and a plan for Megatron writes all of them."""
    path = folder / "config.json"
    path.write_text(json.dumps(config | {"dtype": "bfloat16"}))
    auto = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(folder))
    parameters = sum(parameter.numel() for parameter in model.parameters())
    plan = reshard.plan(path, to="megatron", **options)
    assert plan.parameters == parameters
    assert plan.write_bytes >= 2 * parameters
    return parameters
