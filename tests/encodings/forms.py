"""The fourteen forms, as their own libraries wrote and read them."""

from tests.support import golden, weights

NAMES = sorted(path.name[len("quant_") : -len(".tar.xz")] for path in (golden.ARCHIVES / "quantised").glob("quant_*"))


def unpack(name, folder):
    root = golden.unpack(f"quantised/quant_{name}", folder)
    for part in ("bf16", "quantised", "hf"):
        if weights.config(root / part).get("num_nextn_predict_layers"):  # the default, though none was saved
            weights.edit_config(root / part, num_nextn_predict_layers=0)
    return root


def layout(name):
    """Ranks that cut through blocks and groups, where the family allows that."""
    special = {"deepseek_v4_fp4": {"ep": 2}, "modelopt_fp8": {"tp": 2}, "mxfp4_gpt_oss": {"tp": 2, "ep": 2, "etp": 1}}
    return special.get(name, {"tp": 2, "etp": 2})


def declared(folder):
    config = weights.config(folder)
    return {key: config[key] for key in ("quantization_config", "expert_dtype") if key in config}


def with_scheme(folder, change, **outer):
    settings = weights.config(folder)["quantization_config"]
    next(iter(settings["config_groups"].values()))["weights"] |= change
    return weights.edit_config(folder, quantization_config=settings | outer)
