"""For type checkers: the keywords of each function, but for those that its signature names.

A test compares them with the table of options.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from reshard.options.table import OnProgress, PathText, StoreSettings


class _SourceKeywords(TypedDict, total=False):
    like: PathText | None
    mtp: str
    adapter: PathText | None
    drop_dummy_heads: bool
    rope_interleaved: bool | str | None
    src_options: StoreSettings


class _LayoutKeywords(TypedDict, total=False):
    tp: int | None
    pp: int | None
    vpp: int | None
    ep: int | None
    etp: int | None
    first_stage_layers: int | None
    last_stage_layers: int | None
    count_embedding: bool
    count_loss: bool
    pipeline_layout: str | None


class _ReadingKeywords(_SourceKeywords, total=False):
    layers: str | Sequence[int] | None
    fill_from: PathText | None
    set: Mapping[str, Any] | Sequence[str] | None
    vocab_size: int | None
    workers: int | None
    memory_per_worker: int | str


class _StreamingKeywords(_ReadingKeywords, total=False):
    dst_options: StoreSettings
    executor: str
    progress: bool
    on_progress: OnProgress | None


class _CheckingKeywords(_StreamingKeywords, _LayoutKeywords, total=False):
    optimizer: str | None
    from_master: bool
    accept: str | Sequence[str] | None
    report: PathText | None


class _WritingKeywords(_CheckingKeywords, total=False):
    dtype: str
    keep_plain: str | Sequence[str] | None
    loader: str | None
    model_class: str | None
    layer_spec: str | None
    experts: str | None
    key_scheme: str
    lr: float | None
    min_lr: float | None
    mtp_module: str | None
    vocab_multiple: int | None
    max_shard_size: int | str | None
    world_size: int | None
    fsdp_size: int | None
    overwrite: bool
    verify: str


class _ForwardKeywords(TypedDict, total=False):
    device: str
    verify_dtype: str
    prompt: str | None


class ConvertKeywords(_WritingKeywords, _ForwardKeywords, total=False):
    family: str | None


class AverageKeywords(_WritingKeywords, total=False):
    iteration: int | str | Sequence[int] | None
    weights: str | Sequence[float] | None


class PlanKeywords(ConvertKeywords, total=False):
    weights: str | Sequence[float] | None
    nodes: int | None
    node_cpus: int
    node_gbit: float


class InspectKeywords(_SourceKeywords, total=False):
    iteration: int | str | None


class OpenKeywords(InspectKeywords, _ReadingKeywords, total=False):
    dtype: str
    keep_plain: str | Sequence[str] | None
    from_master: bool
    loader: str | None
    verify: str
    accept: str | Sequence[str] | None


class VerifyKeywords(InspectKeywords, _CheckingKeywords, _ForwardKeywords, total=False):
    level: str


class DiffKeywords(InspectKeywords, _StreamingKeywords, total=False):
    pass


class EvalKeywords(InspectKeywords, _LayoutKeywords, total=False):
    data_options: StoreSettings
    dp: int
    dtype: str
    sequence_length: int | None
    batch_size: int | None
    device: str
    executor: str
    progress: bool


class ArgsKeywords(InspectKeywords, _LayoutKeywords, total=False):
    loader: str | None
    model_class: str | None
    accept: str | Sequence[str] | None


class CleanKeywords(TypedDict, total=False):
    dst_options: StoreSettings
