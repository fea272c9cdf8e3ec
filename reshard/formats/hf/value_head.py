"""TRL's value head, which lies beside a language model's output layer. verl builds a critic so for some families.

It stays under TRL's keys, where TRL looks for it, unless the config is a classifier's.
"""

from reshard.checkpoint.checkpoint import Description
from reshard.containers.sharded import Arrays

WEIGHT = "v_head.summary.weight"
KEYS = (WEIGHT, "v_head.summary.bias")
# The fields in which a classifier's config differs from that of the model inside TRL's wrapper.
OF_A_CLASSIFIER = ("labels", "head_bias", "tied")
OUTPUT_DROPPED = "the output layer, which the value head replaces"


def is_the_score(model: Description, arrays: Arrays) -> bool:
    """Whether the model is a classifier, and TRL's head is the only one that it can have."""
    scores = [prefixes.fill(prefixes.score) for prefixes in model.family.prefixes]
    return bool(model.arch.labels) and WEIGHT in arrays and not any(key in arrays for key in scores)


def output_keys(model: Description, arrays: Arrays) -> list[str]:
    outputs = {prefixes.fill(prefixes.output) for prefixes in model.family.prefixes}
    return sorted(outputs & arrays.keys())


def as_score(model: Description, arrays: Arrays) -> Arrays:
    """The arrays with the head under a classifier's keys, and without the output layer."""
    prefixes = model.family.prefixes[0]
    module = prefixes.fill(prefixes.score).removesuffix("weight")
    renamed = {key: module + key.rpartition(".")[2] for key in KEYS}
    outputs = output_keys(model, arrays)
    return {renamed.get(key, key): array for key, array in arrays.items() if key not in outputs}
