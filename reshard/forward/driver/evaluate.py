"""The loss of a checkpoint on some documents, from a group of ranks."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.driver import accepted, data, sizing
from reshard.forward.driver.check import LOG_SECONDS
from reshard.forward.driver.result import RunInfo
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Session
from reshard.forward.group import Group
from reshard.forward.records import IGNORED, Sample
from reshard.forward.request import MEGATRON, Side
from reshard.layout import Layout

LONGEST = 2048  # the default window, where the model allows it
BATCH_TOKENS = 2048
MOST_ROWS = 8


@dataclass(frozen=True)
class Evaluation:
    loss: float  # the mean over predicted tokens, in nats
    perplexity: float
    tokens: int
    documents: int
    world_size: int  # Megatron ranks; 0 when transformers ran
    dp: int
    layout: str
    device: str
    dtype: str
    sequence_length: int
    summary: list[str]

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no NaN or infinity."""
        return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in asdict(self).items()}


@dataclass(frozen=True)
class Settings:
    layout: Layout
    dp: int = 1
    dtype: str = "fp32"
    sequence_length: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("dp", "sequence_length", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give a whole number of 1 or more.")


def require_language_model(config: configs.Config, url: str) -> None:
    if configs.is_tower(config) or configs.is_classifier(config):
        kind = "a vision tower" if configs.is_tower(config) else "a classifier"
        raise InputError(
            f"{url} is {kind}, which predicts no tokens and so has no loss on text. Compare it with its original by "
            "`reshard verify --level forward`."
        )


def evaluate(
    group: Group, side: Side, documents: list[data.Document], settings: Settings, log: Callable[[str], None]
) -> Evaluation:
    needed = tuple(name for name in side.accepted if name in accepted.TO_LOAD)
    side = replace(side, is_target=True, accepted=needed, stock_modules=accepted.QUERY_RANK not in needed)
    side, unexercised = as_saved(side)
    capacity = group.capacity()
    layout = settings.layout
    megatron = side.format in MEGATRON
    if not megatron and layout == side.layout:  # nanotron's shards are joined
        layout = Layout()
    if not megatron and layout != Layout():
        raise InputError(
            f"transformers runs this checkpoint whole, so {layout} does not apply. Leave the layout out, "
            "or convert the checkpoint with --to megatron first."
        )
    run = sizing.plan_eval(layout, settings.dp, capacity)._replace(dtype=settings.dtype)
    session = Session(group, run.ranks, capacity.gpus > 0)
    for warning in session.warnings:
        log(f"warning: {warning}")
    length = settings.sequence_length or min(
        LONGEST, configs.language(side.config).get("max_position_embeddings") or LONGEST
    )
    samples = _samples(session, side, documents, length)
    problems = session.open(side, run)
    if not problems and (shortfall := session.shortfall()):
        raise InputError(
            f"The model does not fit: {shortfall}. Use --dtype bf16, or more machines and a larger layout."
        )
    problems = problems or [problem for problem in session.call("load_whole").values() if problem]
    if problems:
        raise InputError(f"{side.store.url} does not load. {problems[0].message} Convert or copy it again.")
    ran = RunInfo(side.format, session.surveys[0].spec, layout, layout, run.ranks)
    dp = run.ranks // (layout.tp * layout.pp)
    rows = settings.batch_size or max(1, min(MOST_ROWS, BATCH_TOKENS // len(samples[0].inputs)))
    batches = [samples[start : start + rows] for start in range(0, len(samples), rows)]
    turn = 2 * dp * layout.pp
    total = 0.0
    last = time.monotonic()
    for start in range(0, len(batches), turn):
        total += sum(session.call("loss", batches[start : start + turn]).values())
        if time.monotonic() - last > LOG_SECONDS:
            last = time.monotonic()
            log(f"{min(start + turn, len(batches))} of {len(batches)} batches")
    tokens = sum(label != IGNORED for sample in samples for label in sample.labels)
    loss = total / tokens
    perplexity = math.inf if loss > 700 else math.exp(loss)
    summary = [
        f"Loss {loss:.6f}, perplexity {perplexity:.6g}, over {tokens} tokens",
        f"Ran {ran}{f', DP{dp}' * (dp > 1)}, on {session.device} with {session.backend}, in {settings.dtype}",
    ]
    if needed and megatron:
        summary.append(f"Megatron was given what no flag can say, as accepted: {', '.join(needed)}")
    if unexercised:
        summary.append(f"Never exercised: {'; '.join(unexercised)}")
    if configs.has_tower(side.config):
        summary.append("The data has no images, so the vision tower took no part")
    counts = tokens, len(documents), run.ranks * megatron, dp
    return Evaluation(loss, perplexity, *counts, str(layout), session.device.lower(), settings.dtype, length, summary)


def _samples(session: Session, side: Side, documents: list[data.Document], length: int) -> list[Sample]:
    """Longest first, so that a batch needs little padding and too long a window fails at once."""
    texts = [document.text for document in documents if document.text is not None]
    tokenized = iter(session.first("tokenize", side, texts) if texts else ())
    documents = [d if d.text is None else d._replace(ids=next(tokenized)) for d in documents]
    samples = sorted(data.samples(documents, side.megatron_args["vocab_size"], length), key=lambda s: -len(s.inputs))
    if not samples:
        raise InputError("The data has no token to predict. Give documents of two tokens or more, with some labels.")
    return samples
