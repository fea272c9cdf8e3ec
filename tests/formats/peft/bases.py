"""A tiny base model of each family, for an adapter to be trained on."""

import transformers

from tests.support import golden, tiny, tiny_vision

PEERS = {
    path.name.removesuffix(".tar.xz").partition("_")[2]: path.name.removesuffix(".tar.xz")
    for path in sorted((golden.ARCHIVES / "frontier").glob("*.tar.xz"), reverse=True)
}


def save(family, folder):
    if family == "qwen3_5_text":
        whole = transformers.AutoModelForCausalLM.from_pretrained(save("qwen3_5", folder))
        whole.save_pretrained(folder / "base")
        return folder / "base"
    if family in PEERS:
        return golden.unpack(f"frontier/{PEERS[family]}", folder) / "hf"
    return (tiny if family in tiny.FAMILIES else tiny_vision).save(folder / "base", family)
