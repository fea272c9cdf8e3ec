"""What the public functions return. Each field is a key of the command's --json output."""

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


@dataclass(frozen=True)
class Inspection(Result):
    """Of a checkpoint that records no architecture, the family and all that follows from it are None."""

    path: str
    format: str
    family: str | None
    complete: bool | None
    parameters: int | None
    tensors: int
    bytes: int  # of the weights, counting one copy of each
    dtypes: dict[str, int]  # tensors of each type
    layers: int | None
    mtp_layers: int | None
    experts: int | None
    vocab_size: int | None
    layout: dict[str, Any] | None
    iteration: int | None
    details: dict[str, str]
    optimizer: dict[str, Any] | None  # the state's "kind" and stored "bytes"
    dropped: dict[str, int]  # what a conversion would leave behind, and how many keys of it
    warnings: list[str]
    differences: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # those that any conversion has


@dataclass(frozen=True)
class Estimate(Result):
    source: str
    format: str
    family: str | None
    layout: dict[str, Any]
    parameters: int  # as transformers counts them: without MTP layers and score biases
    tensors: int  # in the model's Hugging Face form, scales aside
    values: int  # in those tensors
    source_bytes: int
    read_bytes: int
    write_bytes: int
    files: int
    requests: int
    read_requests: int
    units: int
    peak_worker_bytes: int
    optimizer: dict[str, Any] | None  # the state's "kind" and stored "bytes", and whether it is "kept"
    projection: dict[str, Any] | None  # with `nodes`
    ranks: list[dict[str, Any]]
    dropped: dict[str, int]
    warnings: list[str]
    loader: str | None = None  # with the model class, where a Megatron target depends on them
    model_class: str | None = None
    checks: dict[str, Any] = dataclasses.field(default_factory=dict)  # what "bytes" and "forward" will read and need
    filled: list[str] = dataclasses.field(default_factory=list)
    folded: list[str] = dataclasses.field(default_factory=list)
    not_crossed: list[str] = dataclasses.field(default_factory=list)
    differences: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # "name", "message" and "accepted"
    accepted: list[str] = dataclasses.field(default_factory=list)


@dataclass(frozen=True)
class Conversion(Result):
    source: str
    target: str
    format: str
    family: str | None
    layout: dict[str, Any]
    read_bytes: int
    write_bytes: int
    resumed_bytes: int
    files: int
    requests: int
    seconds: float
    executor: str
    workers: int
    verify: dict[str, Any]  # "level", then "ok", "bytes" and "forward" for the checks that ran
    world_size: int | None
    stages: list[dict[str, Any]]
    ranks: list[dict[str, Any]]
    dropped: dict[str, int]
    warnings: list[str]
    loader: str | None = None  # with the model class, where a Megatron target depends on them
    model_class: str | None = None
    quantisation: dict[str, Any] | None = None  # what it has lost, in all and in the "worst" tensors
    kernels: str = "native"  # "numpy" if any mover lacked the C extension
    filled: list[str] = dataclasses.field(default_factory=list)  # the parts that came from --fill-from
    folded: list[str] = dataclasses.field(default_factory=list)  # the factors that were multiplied into the weights
    not_crossed: list[str] = dataclasses.field(default_factory=list)  # the settings that stay with the source's trainer
    differences: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    accepted: list[str] = dataclasses.field(default_factory=list)  # the names of those


@dataclass(frozen=True)
class Iterations(Result):
    ok: bool
    source: str
    iterations: list[dict[str, Any]]  # each one's own result, with "iteration", "status", "ok" and "exit_status"
    seconds: float
    warnings: list[str]


@dataclass(frozen=True)
class Verification(Result):
    ok: bool
    level: str
    source: str  # A
    target: str  # B, which the next three describe
    format: str
    family: str | None
    layout: dict[str, Any] | None
    first_mismatch: dict[str, Any] | None
    world_size: int | None
    bytes: dict[str, Any]
    forward: dict[str, Any] | None
    seconds: float
    stages: list[dict[str, Any]]
    ranks: list[dict[str, Any]]
    warnings: list[str]
    alone: bool = False  # there was no B. Only then is the rest filled in
    record: dict[str, Any] | None = None  # its reshard.json: "path", how many "files", and whether "digests" were held
    # Each has "kind", "message", "tensor", "file" and "accepted".
    findings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    accepted: list[str] = dataclasses.field(default_factory=list)  # the kinds of damage that were found, and passed
    equal_experts: list[list[str]] = dataclasses.field(default_factory=list)  # groups of experts, or of their matrices


@dataclass(frozen=True)
class Difference(Result):
    ok: bool
    tensors: int
    only_in_a: list[str]
    only_in_b: list[str]
    different: list[dict[str, Any]]
    first_mismatch: dict[str, Any] | None
    warnings: list[str]
    summary: dict[str, list[dict[str, Any]]] = dataclasses.field(default_factory=dict)  # "by_layer" and "by_module"


@dataclass(frozen=True)
class Flags(Result):
    flags: list[str]
    command: str  # the same, quoted for a shell
    warnings: list[str]
    differences: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    accepted: list[str] = dataclasses.field(default_factory=list)


@dataclass(frozen=True)
class Cleaning(Result):
    target: str
    removed_files: int
    aborted_uploads: int
