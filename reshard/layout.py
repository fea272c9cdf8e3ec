"""Parallel layouts, and which layers each pipeline stage holds."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from reshard.errors import InputError

MAX_RANKS = 1 << 20
MAX_LAYOUT_LENGTH = 100_000
MAX_LAYOUT_STAGES = 4096  # they may be empty, so the model's layers do not bound them


class Stage(NamedTuple):
    """One model chunk: what a pipeline rank holds in one virtual stage."""

    pp: int
    vpp: int
    layers: range
    embedding: bool
    output: bool
    mtp: bool


@dataclass(frozen=True)
class Layout:
    """The parallel sizes, and how layers are placed on the pipeline. Each field is the option of its name."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int = 0  # 0 follows tp
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    count_embedding: bool = False
    count_loss: bool = False
    pipeline_layout: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "etp", self.etp or self.tp)
        for name in ("tp", "pp", "vpp", "ep", "etp"):
            if getattr(self, name) < 1:
                raise InputError(f"--{name} is {getattr(self, name)}. Give a whole number of 1 or more.")
        if self.world_size * self.vpp > MAX_RANKS:
            raise InputError(f"The layout {self} has more than {MAX_RANKS} ranks and chunks. Give smaller sizes.")
        uneven = self.first_stage_layers is not None or self.last_stage_layers is not None
        counted = self.count_embedding or self.count_loss
        ways = [uneven, counted, self.pipeline_layout is not None]
        if ways.count(True) > 1:
            raise InputError(
                "Megatron takes one way of placing layers at a time. Give --pipeline-layout, or "
                "--first-stage-layers and --last-stage-layers, or --count-embedding and --count-loss."
            )
        if self.pipeline_layout is not None:
            chunks = len(expand(self.pipeline_layout))
            if chunks % self.pp or self.vpp not in (1, chunks // self.pp):
                raise InputError(
                    f"--pipeline-layout has {chunks} stages, which --pp {self.pp} and --vpp {self.vpp} do not give. "
                    f"Use --pp {chunks}, or a divisor of it."
                )
            object.__setattr__(self, "vpp", chunks // self.pp)

    @property
    def stage_ranks(self) -> int:
        """The fewest ranks that one pipeline stage needs."""
        return math.lcm(self.tp, self.ep * self.etp)

    @property
    def world_size(self) -> int:
        return self.pp * self.stage_ranks

    def __str__(self) -> str:
        sizes = {"TP": self.tp, "PP": self.pp, "VPP": self.vpp, "EP": self.ep}
        words = [f"{name}{size}" for name, size in sizes.items() if size > 1] or ["TP1"]
        if self.etp != self.tp:
            words.append(f"ETP{self.etp}")
        return " x ".join(words)

    def stages(self, layers: int, mtp_layers: int = 0) -> list[Stage]:
        """The chunks in the order that a token passes through them."""
        if self.vpp > 1 and self.pp == 1:
            raise InputError(f"--vpp {self.vpp} needs a pipeline. Give --pp 2 or more, or leave --vpp out.")
        last = self.pp * self.vpp - 1
        mtp_chunk = last
        if self.pipeline_layout is None:
            counts = self._counts(layers)
        else:
            chunks = expand(self.pipeline_layout)
            _check_order(chunks, layers, mtp_layers)
            counts = [chunk.count("t") for chunk in chunks]
            mtp_chunk = next((i for i, chunk in enumerate(chunks) if "m" in chunk), last)
        stages = []
        start = 0
        for i, count in enumerate(counts):
            stage = Stage(
                pp=i % self.pp,
                vpp=i // self.pp,
                layers=range(start, start + count),
                embedding=i == 0,
                output=i == last,
                mtp=mtp_layers > 0 and i == mtp_chunk,
            )
            stages.append(stage)
            start += count
        return stages

    def _counts(self, layers: int) -> list[int]:
        """The layers in each chunk, where no pipeline layout spells them out."""
        if not layers and self.pp == 1:
            return [0]
        by_rank = self._counts_by_rank(layers)
        if by_rank is None or any(count % self.vpp for count in by_rank):
            virtual = f" of {self.vpp} virtual stages each" if self.vpp > 1 else ""
            raise InputError(
                f"{layers} layers cannot be placed on {self.pp} pipeline stages{virtual} in this way. "
                f"{self._remedy(layers)}"
            )
        counts = [count // self.vpp for count in by_rank] * self.vpp
        if self.count_embedding:
            counts[0] -= 1
        if self.count_loss:
            counts[-1] -= 1
        return counts

    def _counts_by_rank(self, layers: int) -> list[int] | None:
        """The layers on each pipeline rank, with the embedding and the loss if they count. None if they do not fit."""
        if self.pp == 1 and {self.first_stage_layers, self.last_stage_layers} - {None, layers}:
            return None
        ends = {0: self.first_stage_layers, self.pp - 1: self.last_stage_layers}
        fixed = {stage: count for stage, count in ends.items() if count is not None}
        if any(count < 1 for count in fixed.values()):
            return None
        rest = layers - sum(fixed.values())
        if self.count_embedding:
            rest += 1
        if self.count_loss:
            rest += 1
        other_ranks = self.pp - len(fixed)
        if not other_ranks:
            return None if rest else [fixed[stage] for stage in range(self.pp)]
        if rest <= 0 or rest % other_ranks:
            return None
        return [fixed.get(stage, rest // other_ranks) for stage in range(self.pp)]

    def _remedy(self, layers: int) -> str:
        """The flags that would place this many layers."""
        chunks = self.pp * self.vpp
        if layers % chunks == 0:
            return f"Use --pp {self.pp} with no other placement flag."
        even = nearest(self.pp, [pp for pp in range(1, layers + 1) if layers % (pp * self.vpp) == 0])
        fallback = f", or --pp {even}" if even else ""
        placed = self.count_embedding or self.count_loss or self.first_stage_layers or self.last_stage_layers
        add = "Replace the placement flags with" if placed else "Add"
        middle = math.ceil(layers / chunks)
        ends = layers - middle * (chunks - 2)
        if self.vpp == 1 and ends >= 2:
            return f"{add} --first-stage-layers {ends - ends // 2} --last-stage-layers {ends // 2}{fallback}."
        least, longer = divmod(layers, chunks)
        text = layout_string([least + 1] * longer + [least] * (chunks - longer))
        if len(text) <= MAX_LAYOUT_LENGTH // 100:
            return f"{add} --pipeline-layout '{text}'{fallback}."
        if chunks > layers:
            return "Use fewer stages than the model has layers."
        return f"Use fewer stages{fallback}."


def nearest(wanted: int, legal: list[int]) -> str:
    """The legal values on each side of the wanted one, as text."""
    below = [value for value in legal if value < wanted]
    above = [value for value in legal if value > wanted]
    return " or ".join(map(str, below[-1:] + above[:1]))


def layout_string(counts: list[int], mtp_layers: int = 0, mtp_chunk: int = -1) -> str:
    """Megatron's notation for these numbers of layers a chunk."""
    chunks = [f"t*{count}" if count > 2 else "t" * count for count in counts]
    chunks[mtp_chunk] += "m" * mtp_layers
    return "E" + "|".join(chunks) + "L"


def expand(text: str) -> list[str]:
    """A pipeline layout string as one string of E, t, m and L for each chunk."""
    flat = re.sub(r"[,\s\\]", "", text)
    bad = InputError(
        f"The pipeline layout {text[:80]!r} cannot be read. Write stages of E (embedding), t (layer), m (MTP) and "
        "L (loss), separated by |, with x*n or (...)*n to repeat: 'Et*3|(tt|)*2,tL'."
    )
    too_long = InputError(
        f"The pipeline layout {text[:80]!r} is past the limit of {MAX_LAYOUT_STAGES:,} stages, or of "
        f"{MAX_LAYOUT_LENGTH:,} characters with its repeats written out. Give a shorter one."
    )
    if len(flat) > MAX_LAYOUT_LENGTH:
        raise too_long
    term = r"(?:\(([EtmL|]+)\)|([EtmL|]))(?:\*(\d{1,18}))?"
    if not re.fullmatch(f"(?:{term})+", flat):
        raise bad
    terms = [(group or letter, int(times or 1)) for group, letter, times in re.findall(term, flat)]
    if sum(len(body) * times for body, times in terms) > MAX_LAYOUT_LENGTH:
        raise too_long
    chunks = "".join(body * times for body, times in terms).split("|")
    if len(chunks) > MAX_LAYOUT_STAGES:
        raise too_long
    return chunks


def _check_order(chunks: list[str], layers: int, mtp_layers: int) -> None:
    flat = "".join(chunks)
    if flat.count("t") != layers or flat.count("m") != mtp_layers:
        raise InputError(
            f"The pipeline layout has {flat.count('t')} layers (t) and {flat.count('m')} MTP layers (m), but the "
            f"model has {layers} and {mtp_layers}. Change the layout to match."
        )
    ordered = flat == f"E{'t' * layers}{'m' * mtp_layers}L" and "E" in chunks[0] and "L" in chunks[-1]
    with_mtp = [chunk for chunk in chunks if "m" in chunk]
    if not ordered or len(with_mtp) > 1:
        raise InputError(
            "The pipeline layout is out of order. Put E first in the first stage, then the layers, then all MTP "
            "layers in one stage, and L last in the last stage."
        )
