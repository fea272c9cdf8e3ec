"""The keys and settings of a PEFT folder. The factors of routed experts are either fused, or one pair an expert."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.families.renames import NO_RENAMES, Renames, renamed
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.in_memory import LAST_OF_EXPERTS
from reshard.formats.peft.read import ROOT
from reshard.pieces import PADDING, Box, Piece, Shape


class PeftArray(NamedTuple):
    key: str
    shape: Shape
    pieces: list[Piece]


class Strength(NamedTuple):
    rank: int
    alpha: float


class Adapted(NamedTuple):
    """A parameter of transformers' model that has factors."""

    entry: Entry
    rank: int  # of each matrix in it
    scale: float
    shares_a: bool  # whether the parts of each member were one layer in training

    @property
    def is_experts(self) -> bool:
        return self.entry.is_stacked

    @property
    def is_linear(self) -> bool:
        """A router and fused experts are no linear layers, so PEFT takes them as parameters."""
        return not self.is_experts and not self.entry.first_tensor.endswith(".router")

    @property
    def parts(self) -> list[str]:
        """The parts of each member, such as gate and up."""
        return [name.rpartition(".")[2] for name in self.entry.members[0]]

    @property
    def joined_rank(self) -> int:
        """The ranks of parts that were trained apart lie side by side."""
        return self.rank if self.shares_a else self.rank * len(self.parts)

    def at_rank(self, rank: int) -> Strength:
        return Strength(rank, round(self.scale * rank, 9))


class Spelling(NamedTuple):
    by_expert: bool = False
    expert_renames: Renames = NO_RENAMES  # of keys such as `mlp.experts.0.gate_proj`
    renames: Renames = NO_RENAMES  # of the other modules' keys
    # PEFT joins the factors by expert as it loads, at twice the rank. For most families it knows that by itself.
    states_joined_rank: bool = False

    def splits(self, adapted: Adapted) -> bool:
        return self.by_expert and adapted.is_experts

    def strength(self, adapted: Adapted) -> Strength:
        return adapted.at_rank(adapted.rank if self.splits(adapted) else adapted.joined_rank)

    def usual_strength(self, adapter: Mapping[str, Adapted]) -> Strength:
        counts = Counter(map(self.strength, adapter.values()))
        return counts.most_common(1)[0][0] if counts else Strength(8, 8)


def module_of(key: str) -> str:
    return key.rpartition(".")[0]


def factors(adapter: Mapping[str, Adapted], spelling: Spelling) -> Iterator[PeftArray]:
    for key, adapted in adapter.items():
        if spelling.splits(adapted):
            yield from _by_expert(adapted, spelling)
            continue
        wrapper = module_of(key)
        outermost = f"{wrapper}.{LAST_OF_EXPERTS}"
        if adapted.is_experts and key != outermost and outermost in adapter:
            wrapper += ".base_layer"
        yield from _joined(adapted.entry, ROOT + renamed(wrapper, spelling.renames), adapted.rank, adapted.joined_rank)


def _expert_module(adapted: Adapted, expert: str, part: str, spelling: Spelling) -> str:
    return renamed(f"{module_of(adapted.entry.key)}.{expert}.{part}_proj", spelling.expert_renames)


def _by_expert(adapted: Adapted, spelling: Spelling) -> Iterator[PeftArray]:
    rows, columns = adapted.entry.shape
    rank = adapted.rank
    for expert, names in enumerate(adapted.entry.members):
        for part, name in zip(adapted.parts, names, strict=True):
            module = ROOT + _expert_module(adapted, str(expert), part, spelling)
            owner = names[0] if adapted.shares_a else name
            a = Piece(owner + LORA_A, Box.whole(rank, columns), 0, columns, 1)
            b = Piece(name + LORA_B, Box.whole(rows, rank), 0, rank, 1)
            yield PeftArray(f"{module}.lora_A.weight", (rank, columns), [a])
            yield PeftArray(f"{module}.lora_B.weight", (rows, rank), [b])


def _joined(entry: Entry, module: str, part_rank: int, rank: int) -> list[PeftArray]:
    """lora_A is [experts, rank, inputs] and lora_B [outputs, rank, experts]."""
    if entry.members == [("embed",)]:
        return _of_embedding(entry, module, rank)
    _, columns = entry.shape
    heights = entry.part_rows
    experts = len(entry.members)
    line = rank * experts
    first_rows, row_step = entry.spacing_of_parts()
    a = []
    b = []
    for expert, names in enumerate(entry.members):
        for part, name in enumerate(names):
            first_rank = part * part_rank
            if first_rank < rank:  # parts that share an A have the first one's
                offset = (expert * rank + first_rank) * columns
                a.append(Piece(name + LORA_A, Box.whole(part_rank, columns), offset, columns, 1))
            for start in range(0, rank, part_rank):
                offset = first_rows[part] * line + start * experts + expert
                tensor = name + LORA_B if start == first_rank % rank else PADDING  # B is block-diagonal
                b.append(Piece(tensor, Box.whole(heights[part], part_rank), offset, row_step * line, experts))
    return [
        PeftArray(f"{module}.lora_A.weight", (line, columns), a),
        PeftArray(f"{module}.lora_B.weight", (sum(heights), line), b),
    ]


def _of_embedding(entry: Entry, module: str, rank: int) -> list[PeftArray]:
    """PEFT's factors of an embedding are the transposes of a linear layer's, so A and B change places."""
    rows, columns = entry.shape
    a = Piece("embed" + LORA_A, Box.whole(rank, columns), 0, 1, rank)
    b = Piece("embed" + LORA_B, Box.whole(rows, rank), 0, 1, rows)
    return [
        PeftArray(f"{module}.lora_embedding_A", (rank, rows), [b]),
        PeftArray(f"{module}.lora_embedding_B", (columns, rank), [a]),
    ]


def settings(adapter: Mapping[str, Adapted], spelling: Spelling) -> dict[str, Any]:
    """The keys of adapter_config.json that say what is adapted, and how strongly."""
    usual = spelling.usual_strength(adapter)
    modules: list[str] = []
    parameters: list[str] = []
    unusual: dict[str, Strength] = {}
    for key, adapted in adapter.items():
        target = renamed(key, spelling.renames)
        if adapted.is_linear:
            target = target.removesuffix(".weight")
            modules.append(target)
        else:
            parameters.append(target)
        if spelling.splits(adapted):
            # By these names SGLang knows to adapt the experts, and PEFT that it will join two ranks.
            modules += [f"{module_of(target)}.{part}_proj" for part in adapted.parts]
            unusual |= _unusual_by_expert(adapted, spelling, usual)
        elif spelling.strength(adapted) != usual:
            unusual[re.escape(target)] = spelling.strength(adapted)
    return {
        "r": usual.rank,
        "lora_alpha": int(usual.alpha) if usual.alpha == int(usual.alpha) else usual.alpha,
        "rank_pattern": {pattern: strength.rank for pattern, strength in unusual.items()},
        "alpha_pattern": {pattern: strength.alpha for pattern, strength in unusual.items()},
        "target_modules": modules,
        "target_parameters": parameters or None,
    }


def _unusual_by_expert(adapted: Adapted, spelling: Spelling, usual: Strength) -> dict[str, Strength]:
    """vLLM looks a pattern up by each expert's key, and PEFT by the parameter that it has joined them for."""
    patterns = {}
    strength = spelling.strength(adapted)
    if strength != usual:
        for part in adapted.parts:
            module = re.escape(_expert_module(adapted, "EXPERT", part, spelling))
            patterns[module.replace("EXPERT", r"\d+")] = strength
    if strength != usual or (spelling.states_joined_rank and len(adapted.parts) > 1):
        patterns[re.escape(adapted.entry.key)] = adapted.at_rank(adapted.rank * len(adapted.parts))
    return patterns
