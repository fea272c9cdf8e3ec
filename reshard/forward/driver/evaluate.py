"""The loss of a checkpoint on some documents, from a group of ranks."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.driver import accepted, batches, data, sizing
from reshard.forward.driver.pacing import Log, seldom
from reshard.forward.driver.result import RunInfo, finite
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Assignment, OpenSide, Session
from reshard.forward.group import Group
from reshard.forward.records import IGNORED, RunSpec, Sample
from reshard.forward.request import Side
from reshard.layout import Layout

LONGEST = 2048  # the default window, where the model allows it
LARGEST_LOSS = 700  # whose perplexity a float still holds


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
        """The fields as JSON's values, with null for NaN and infinity."""
        return dict(finite(asdict(self)))


@dataclass(frozen=True)
class Settings:
    layout: Layout
    dp: int = 1
    dtype: str = "fp32"
    sequence_length: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in ("dp", "sequence_length", "batch_size"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give a whole number of 1 or more.")


def require_language_model(config: configs.Config, url: str) -> None:
    if configs.is_tower(config) or configs.is_classifier(config):
        kind = "a vision tower" if configs.is_tower(config) else "a classifier"
        raise InputError(
            f"{url} is {kind}, which predicts no tokens and so has no loss on text. Compare it with its original by "
            "`reshard verify --level forward`."
        )


def evaluate(group: Group, side: Side, documents: list[data.Document], settings: Settings, log: Log) -> Evaluation:
    """Run the whole model over the documents, as its loader would build it."""
    needed = tuple(name for name in side.accepted if name in accepted.TO_LOAD)
    side = replace(side, is_target=True, accepted=needed, stock_modules=accepted.QUERY_RANK not in needed)
    side, unexercised = as_saved(side)
    capacity = group.capacity()
    layout = _running_layout(side, settings.layout)
    run = sizing.plan_eval(layout, settings.dp, capacity)._replace(dtype=settings.dtype)
    dp = run.ranks // (layout.tp * layout.pp)
    session = Session(group, run.ranks, min(run.ranks, capacity.gpus))
    for warning in session.warnings:
        log(f"warning: {warning}")

    length = settings.sequence_length or _default_length(side)
    samples = _samples(session, side, documents, length)
    opened = _load(session, side, run)
    total = _summed_loss(opened, batches.rounds(samples, dp * layout.pp, settings.batch_size), log)
    tokens = sum(len(sample.labels) - sample.labels.count(IGNORED) for sample in samples)
    loss = total / tokens
    perplexity = math.inf if loss > LARGEST_LOSS else math.exp(loss)

    ran = str(RunInfo(side.format, opened.survey.spec, layout, layout, run.ranks))
    if dp > 1:
        ran += f", DP{dp}"
    summary = [
        f"Loss {loss:.6f}, perplexity {perplexity:.6g}, over {tokens} tokens",
        f"Ran {ran}, on {session.device} with {session.backend}, in {settings.dtype}",
        *_caveats(side, unexercised),
    ]
    return Evaluation(
        loss=loss,
        perplexity=perplexity,
        tokens=tokens,
        documents=len(documents),
        world_size=run.ranks if side.is_megatron else 0,
        dp=dp,
        layout=str(layout),
        device=session.device.lower(),
        dtype=settings.dtype,
        sequence_length=length,
        summary=summary,
    )


def _running_layout(side: Side, asked: Layout) -> Layout:
    if side.is_megatron:
        return asked
    if asked not in (Layout(), side.layout):  # nanotron's shards have a layout, and are joined
        raise InputError(
            f"transformers runs this checkpoint whole, so {asked} does not apply. Leave the layout out, "
            "or convert the checkpoint with --to megatron first."
        )
    return Layout()


def _default_length(side: Side) -> int:
    positions: int = configs.language(side.config).get("max_position_embeddings") or LONGEST
    return min(positions, LONGEST)


def _load(session: Session, side: Side, run: RunSpec) -> OpenSide:
    """Have the ranks hold the whole model, or refuse it."""
    (opened,) = session.open(Assignment(side, run))
    if problems := opened.problems:
        raise _unloadable(side, problems[0].message)
    if shortfall := opened.shortfall():
        raise InputError(
            f"The model does not fit: {shortfall}. Use --dtype bf16, or more machines and a larger layout."
        )
    if problem := opened.load_whole():
        raise _unloadable(side, problem.message)
    return opened


def _unloadable(side: Side, reason: str) -> InputError:
    return InputError(f"{side.store.url} does not load. {reason} Convert or copy it again.")


def _summed_loss(opened: OpenSide, rounds: list[batches.Round], log: Log) -> float:
    """The loss of all tokens. The ranks are given a round of batches at a time, and share them out."""
    log = seldom(log)
    count = sum(map(len, rounds))
    total = 0.0
    done = 0
    for together in rounds:
        total += sum(opened.call("loss", together).values())
        done += len(together)
        log(f"{done} of {count} batches")
    return total


def _caveats(side: Side, unexercised: list[str]) -> list[str]:
    lines = []
    if side.accepted and side.is_megatron:
        lines.append(f"Megatron was given what no flag can say, as accepted: {', '.join(side.accepted)}")
    if unexercised:
        lines.append(f"Never exercised: {'; '.join(unexercised)}")
    if configs.has_tower(side.config):
        lines.append("The data has no images, so the vision tower took no part")
    return lines


def _samples(session: Session, side: Side, documents: list[data.Document], length: int) -> list[Sample]:
    """The data's windows, longest first, so that a batch needs little padding and too long a window fails at once."""
    samples = list(data.samples(_tokenized(session, side, documents), side.sizes.vocabulary, length))
    if not samples:
        raise InputError("The data has no token to predict. Give documents of two tokens or more, with some labels.")
    return sorted(samples, key=lambda sample: len(sample.inputs), reverse=True)


def _tokenized(session: Session, side: Side, documents: list[data.Document]) -> list[data.Document]:
    """The documents, with ids for those that are text."""
    texts = [document.text for document in documents if document.text is not None]
    if not texts:
        return documents
    ids = iter(session.first("tokenize", side, texts))
    return [document if document.text is None else document._replace(ids=next(ids)) for document in documents]
