"""What the driver and the ranks tell each other. Plain values and numpy arrays, so the driver needs no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.dtypes import Values
from reshard.forward.group import Label
from reshard.forward.logits import LogitSums
from reshard.layout import Layout

# A model is checked in steps: this one, then each layer by its number, then the output at the number of layers.
# MTP layers come after that, so each one's step is one more than its number.
EMBEDDING = -1
# A vision tower's steps come before those: its patches, its blocks counted up from the first, then its projector.
PATCHES = -100_001
FIRST_BLOCK = -100_000
PROJECTOR = -2
UNCHOSEN = -1.0  # in a table of routing weights, [tokens, experts]: the token does not go to this expert
IGNORED = -100  # a label that adds nothing to the loss


def step_of_layer(layer: int, layers: int) -> int:
    """The step that runs a layer. `layers` is how many the decoder has."""
    return layer if layer < layers else layer + 1


def layer_of_step(step: int, layers: int) -> int:
    return step if step < layers else step - 1


class Mismatch(NamedTuple):
    """One reason why a check fails."""

    layer: int | None
    module: str
    expert: int | None
    message: str


class Precision(NamedTuple):
    """How most of a checkpoint's weights are stored."""

    plain: str = "fp32"
    routed: str | None = None  # the experts' quantisation: a key of MANTISSA_BITS
    others: str | None = None  # and that of the other matrices
    form: str = ""  # equal for two checkpoints that are quantised alike
    products: str | None = None  # what the weights that a factor was folded into are rounded to


class LongContext(NamedTuple):
    """How each layer's attention is probed beyond the prompt."""

    positions: int  # the far rows end at the last of so many
    rows: int
    windows: tuple[int, ...]  # the sizes at whose edge it is seen how far attention reaches


class RunSpec(NamedTuple):
    """How one side is to be run."""

    layout: Layout
    ranks: int
    dtype: str = "fp32"
    rounding: Precision | None = None  # round the weights as they load, to see what that costs
    merged: str = "fp32"  # what the weights that an adapter changes are rounded to
    ids_in_use: int = 0  # stored rows up to here are compared, even if the config takes them for padding
    mtp_layers: int = 0
    teams: int = 1  # of `ranks` each. They share out each layer's experts, and take dense layers in turn
    long_context: LongContext | None = None  # known once both sides are open
    unwatched: tuple[str, ...] = ()  # modules that are compared only through the next one
    one_expert: bool = False  # only each layer's first is built and looked for, so it can be surveyed and not run

    @property
    def all_ranks(self) -> int:
        return self.ranks * self.teams


class Post(NamedTuple):
    """A rank's place among those of its side."""

    number: int
    meeting_point: str  # a rank that is in the process groups which were formed there stays in them
    neighbours: int  # the ranks of its machine that work at one time, itself included
    threads: int  # for a step in which all ranks compute
    leader_threads: int  # for one in which the others mostly wait


class Machine(NamedTuple):
    """Where a rank runs. Sizes are in bytes."""

    name: str
    cores: int
    free: int
    gpu_free: int | None
    peak: int  # of the rank's own host memory so far
    engine_fault: str | None  # why its Transformer Engine cannot be imported


class ModelShape(NamedTuple):
    """What two models must share for their activations to be comparable."""

    layers: int
    hidden_size: int
    vocabulary: int
    experts: int
    experts_per_token: int
    moe_layers: tuple[int, ...]
    labels: int = 0  # of a classifier
    vision_layers: int = 0
    vision_hidden_size: int = 0
    image_patches: int = 0
    image_tokens: int = 0
    mtp_layers: int = 0

    @property
    def tower_steps(self) -> list[int]:
        if not self.vision_layers:
            return []
        steps = [PATCHES, *range(FIRST_BLOCK, FIRST_BLOCK + self.vision_layers)]
        if self.layers:
            steps.append(PROJECTOR)
        return steps

    @property
    def steps(self) -> list[int]:
        if not self.layers:
            return self.tower_steps
        return [*self.tower_steps, *range(EMBEDDING, self.layers + 1 + self.mtp_layers)]


NO_LANGUAGE_MODEL = ModelShape(layers=0, hidden_size=0, vocabulary=0, experts=0, experts_per_token=0, moe_layers=())


@dataclass
class RankSurvey:
    """What a rank learns from a model on the meta device and the checkpoint's headers."""

    shape: ModelShape
    steps: list[int]  # those that this rank takes part in
    spec: str
    precision: Precision
    whole_bytes: int  # the memory that this rank needs to hold all of its share, as eval does
    problems: list[Mismatch] = field(default_factory=list)
    unclaimed: set[str] = field(default_factory=set)  # stored tensors that this rank did not ask for
    claimed: set[str] = field(default_factory=set)  # those that it did, where ranks do not all see the same files
    unexercised: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # the language model's config, as transformers completes it

    def add_problem(self, message: str, layer: int | None = None, expert: int | None = None) -> None:
        """Note a way in which the checkpoint does not fit the model."""
        self.problems.append(Mismatch(layer, "load", expert, message))


class FarRows(NamedTuple):
    """What a layer's attention makes of a few rows at far positions."""

    positions: list[int]
    values: Values
    shrunk: Values | None  # the reference's once more, with its positions two ulps smaller


class Trial(NamedTuple):
    """Router logits, and what the reference makes of them."""

    logits: Values
    weights: Values
    firm: Values  # the rows whose choice of experts does not hang on a near tie


class Carry(NamedTuple):
    """What one step of a side hands to its next."""

    hidden: Values
    picks: Values | None = None  # the tokens that the last indexer chose for each, or -1
    features: tuple[Values, ...] = ()  # of the image: those of each deepstack block, and then the projector's


@dataclass
class Trace:
    """What the reference computed in one step. Every array has a row for each token."""

    modules: dict[str, Values] = field(default_factory=dict)
    experts: dict[int, Values] = field(default_factory=dict)
    routing: Values | None = None
    trial: Trial | None = None
    far: FarRows | None = None
    reach: dict[int, int] = field(default_factory=dict)  # by position, how many tokens the token there attends to


class Slab(NamedTuple):
    """What the reference computed from some rows of the embedding or the head."""

    rows: range
    values: Label  # an array with a column for each of those rows
    usual: float  # the median size of those columns


@dataclass
class Errors:
    """Relative errors against a Trace."""

    modules: dict[str, float] = field(default_factory=dict)
    experts: dict[int, float] = field(default_factory=dict)
    twins: dict[int, int] = field(default_factory=dict)  # an expert, and another of the reference's that it resembles
    details: dict[str, str] = field(default_factory=dict)


class Traced(NamedTuple):
    """What the reference left on the shelf in one step. One rank speaks for it, and each adds its own slabs."""

    trace: Label | None
    following: Label | None  # the Carry for its next step
    slabs: list[Slab]
    noise: Errors | None = None


class Given(NamedTuple):
    """One step of the reference, for ranks that are to repeat it."""

    step: int
    ids: list[int]
    inputs: Label | None  # the Carry that it took. A first step takes none
    trace: Label
    slabs: list[Slab]


class Passes(NamedTuple):
    """Which passes the target makes through a step. Its errors are those of the first."""

    forced: bool  # each module is given the reference's input
    carried: bool  # its own state goes through
    steered: bool  # in that pass, a token that picks other experts follows the reference's


FORCED = Passes(forced=True, carried=False, steered=False)


class Replayed(NamedTuple):
    """One rank's answer for a step of the target."""

    errors: Errors
    following: Label | None = None  # the Carry for its next step
    rerouted: int = 0  # the tokens that followed the reference's experts
    sums: LogitSums | None = None
    last_token: dict[str, Any] | None = None  # a classifier's verdict


class OddTensor(NamedTuple):
    """A tensor with values that no trained weight should have."""

    tensor: str
    kind: str  # "zero", "large" or "not finite"
    layer: int | None
    expert: int | None


class Remarks(NamedTuple):
    """What a rank noticed while it loaded weights."""

    problems: list[Mismatch]
    flags: list[OddTensor]
    unexercised: list[str]


class Prompt(NamedTuple):
    """The tokens that both sides are run on."""

    ids: list[int]
    answer: int | None  # where the answer starts
    origin: str


class Sample(NamedTuple):
    """One window of eval's data."""

    inputs: list[int]
    labels: list[int]  # the token that follows each input
