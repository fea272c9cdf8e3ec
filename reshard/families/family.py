"""A family is data: how its config spells an architecture, and what Hugging Face calls its tensors."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from reshard import gap_names
from reshard.errors import ConfigValueError, InputError
from reshard.families.renames import NO_RENAMES, Renames, Split
from reshard.families.unmapped import Watched, dotted
from reshard.loaders import CORE, USUAL, Build
from reshard.model import Arch

Config = Mapping[str, Any]
MAX_EXPERTS = 1 << 18  # eleven times Kimi-K2's


class Field(NamedTuple):
    """One part of a config, in both directions."""

    read: Callable[[Config, Config], Config]  # from the config and the Arch fields so far, to more Arch fields
    write: Callable[[Arch], Config]


class Fused(NamedTuple):
    """One array that holds these matrices: of one block, or of every expert as [experts, out, in] unless transposed.

    Those of one block may differ in their rows, as queries and keys do, if each lies whole after the one before.
    """

    key: str
    parts: tuple[str, ...]
    transposed: bool = False
    interleaved: bool = False  # the parts' rows alternate


class Row(str):
    """The key of a vector that is stored as a matrix of one row."""


class Padded(str):
    """The key of a vector that is stored with zeros after it, up to a multiple. It is read without them too."""

    MULTIPLE = 128


class Parts(NamedTuple):
    """Keys that each hold a run of a matrix's rows, with {} for its number."""

    key: str
    field: str  # Arch's, which says how many


class Outside(NamedTuple):
    """The whole key of a decoder layer's tensor that lies outside its prefix. It may name {body} and {layer}."""

    key: str
    first: int = 0  # the layer for which {layer} is 0


Spelling = str | Fused | Parts | Outside
# From a layer's logical tensor to its key after the layer's prefix. A bias follows its weight.
Names = Mapping[str, Spelling]


class InMemory(NamedTuple):
    """How transformers' state dict differs from the release's files, beyond its prefixes and its fused experts."""

    renames: Renames = NO_RENAMES  # of whole keys
    names: Names = MappingProxyType({})  # of the arrays that it joins. The renames apply to these too
    splits: Sequence[Split] = ()

    def then(self, outer: "InMemory") -> "InMemory":
        """The differences of a model that holds this one."""
        return InMemory({**self.renames, **outer.renames}, {**self.names, **outer.names}, (*self.splits, *outer.splits))


AS_RELEASED = InMemory()


class Prefixes(NamedTuple):
    """What comes before the keys of each part of a model, and the keys at its ends."""

    body: str = "model."
    head: str = ""
    tower: str = ""
    projector: str = ""
    # The rest may name {body} and {head}. {layer} counts on from the decoder's layers, and {mtp} from 0.
    embed: str = "{body}embed_tokens.weight"
    norm: str = "{body}norm.weight"
    output: str = "{head}lm_head.weight"
    score: str = "{head}score.weight"  # a classifier's output
    layer: str = "{body}layers.{layer}."
    mtp_layer: str = "{body}layers.{layer}."
    mtp: str = "{body}layers.{layer}."  # before the names that start with "mtp."

    def fill(self, template: str, layer: int = 0, mtp: int = 0) -> str:
        """The key or prefix that one of these templates stands for."""
        return template.format(body=self.body, head=self.head, layer=layer, mtp=mtp)

    def before(self, name: str, layer: int, decoder_layers: int) -> str:
        """What comes before the family's name for this logical tensor of a layer."""
        if layer < decoder_layers:
            template = self.layer
        elif name.startswith("mtp."):
            template = self.mtp
        else:
            template = self.mtp_layer
        return self.fill(template, layer, layer - decoder_layers)


class Numbered(NamedTuple):
    """The first layers of a model, where what they compute depends on their numbers. --layers cannot move those."""

    count: Callable[[Arch], int]
    why: str  # a clause, for the refusal
    whole: bool = False  # it depends on how many there are too, so --layers can leave out none


class Served(NamedTuple):
    """The names that vLLM and SGLang read, where no spelling serves both them and transformers."""

    names: Names
    why: str  # a sentence, without its full stop


class Reading(NamedTuple):
    """Something that serving engines take from a config otherwise than transformers does. See engine_keys.py."""

    engines: Sequence[str]  # those that build another model unless it holds
    holds: Callable[[Config, Arch], bool]  # whether they take the language model's config for this model
    keys: Callable[[Config, Arch], Config]  # those that make it hold, if any do
    assumption: str = ""  # a clause for the refusal, where some models have no such keys
    tower: bool = False  # it goes by vision_config, in place of the language model's config
    by_design: bool = False  # it is about the model's design, and not about a pattern of layers that a cut can break
    silent: bool = True  # the engines give no error where it fails


class HardCoded(NamedTuple):
    """A setting that a Megatron loader does not take from the config. See hard_coded.py."""

    name: gap_names.Name
    holds: Callable[[Config, Arch], bool]  # whether the loader's value is this model's, by the language model's config
    built_with: str  # what the loader gives every such model, for the refusal


class Guess(NamedTuple):
    """That a model_type with no family is one of ours under another name. Only a forward check can prove it."""

    model_type: str
    architecture: str  # transformers' class for that type
    family: str
    resolved: Config  # the keys that transformers adds to the config, or changes
    switches: Mapping[str, bool]  # the fields of Arch that the headers decide, and the order of RoPE
    keys: Mapping[str, str]  # by logical tensor, where the model has one of the family's other spellings
    judged: Sequence[str]  # keys that transformers may read, and the family does not

    def completed(self, config: Config) -> dict[str, Any]:
        return {**config, **self.resolved}


@dataclasses.dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    fields: Sequence[Field]
    names: Names
    other_names: Sequence[Names] = ()  # reshard reads these too
    prefixes: Sequence[Prefixes] = (Prefixes(),)  # the first is written, and all are read
    tower_names: Sequence[Names] = ()  # likewise
    mtp_names: Names = dataclasses.field(default_factory=dict)  # where an MTP layer's differ
    follows_headers: bool = False  # its releases differ, so the spelling of --like, or of the source, is written
    builds: Sequence[Build] = (USUAL,)  # those that have been judged. The first is written unless --loader is given
    hard_coded: Mapping[str, Sequence[HardCoded]] = dataclasses.field(default_factory=dict)  # by loader
    numbered: Numbered | None = None
    readings: Sequence[Reading] = ()
    loaded_names: Sequence[Names] = ()  # those of other_names that its loaders read too. No others are written plain
    # Those that transformers reads in place of `names`, by the config's quant_method, even of plain tensors.
    names_by_method: Mapping[str, Names] = dataclasses.field(default_factory=dict)
    served: Served | None = None
    in_memory: InMemory = AS_RELEASED
    resaved: Renames = dataclasses.field(default_factory=dict)  # from save_pretrained's own keys to the release's
    guess: Guess | None = None  # where it stands in for a type that has no family
    # Other models with the same model_type, by their class's name before "For": a family, or why there is none.
    generations: Mapping[str, "Family | str"] = dataclasses.field(default_factory=dict)

    @property
    def in_core(self) -> bool:
        """Whether megatron-core has its modules."""
        return any(build.loader == CORE for build in self.builds)

    @property
    def fuses_experts(self) -> bool:
        return isinstance(self.names.get("experts.down"), Fused)

    def generation_of(self, config: Config) -> "Family":
        """The family of a config that has this model_type. Where several models share that, its class decides."""
        if not self.generations:
            return self
        generations = {self.architecture.partition("For")[0]: self, **self.generations}
        classes = config.get("architectures")
        name = str(classes[0]) if isinstance(classes, list) and classes else ""
        generation = generations.get(name.partition("For")[0].removesuffix("Model"))
        if isinstance(generation, Family):
            return generation
        why = generation or (
            "several models have that model_type, and the architectures of config.json name none that it knows, "
            f"such as {self.architecture}."
        )
        raise NoFamilyError(f"reshard does not convert this {self.model_type}: {why}")

    def read(self, config: Config) -> Arch:
        """The architecture that a config describes, with the keys that no field reads as its `unmapped`."""
        values: dict[str, Any] = {}
        watched = Watched(self.guess.completed(config) if self.guess else config)
        try:
            for field in self.fields:
                values.update(field.read(watched, values))
            arch = Arch.of(values)
            _ = arch.stack  # a block refuses sizes that do not fit each other
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise ConfigValueError(f"config.json holds a value that cannot be used ({error}).") from error
        if (len(arch.moe_layers) + arch.mtp_layers) * arch.experts > MAX_EXPERTS:
            raise ConfigValueError(f"config.json describes more than {MAX_EXPERTS} experts in all its layers.")
        unmapped = dict(watched.unmapped())
        if self._is_custom(config):
            unmapped["auto_map"] = config["auto_map"]
        # A field that reads from a copy of the config shows its keys only as it writes.
        if unmapped:
            for name in dotted(self.write(arch)):
                unmapped.pop(name, None)
        return dataclasses.replace(arch, unmapped=unmapped)

    def _is_custom(self, config: Config) -> bool:
        """Whether the model is a class in its own code, of another name. That may compute anything from the weights."""
        names = config.get("architectures")
        if not config.get("auto_map") or not isinstance(names, list):
            return False
        stem = self.architecture.partition("For")[0]
        usual = (self.architecture, f"{stem}For", f"{stem}Model")
        return any(not str(name).startswith(usual) for name in names)

    def write(self, arch: Arch) -> dict[str, Any]:
        """The config that comes nearest to this architecture. A nested key is named as `part.key`."""
        config: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        for field in self.fields:
            config.update(field.write(arch))
        return config

    def expresses(self, arch: Arch) -> bool:
        """Whether a config of this family can describe the architecture."""
        return not self.unexpressed(arch)

    def unexpressed(self, arch: Arch) -> list[str]:
        """The fields whose values it cannot hold. That is all of them, if it cannot hold such a model at all."""
        try:
            differing = arch.differences(self.read(self.write(arch)))
        except InputError:
            return list(arch.values())
        if "mtp.proj" in self.names:  # the tensors show how many there are
            return [name for name in differing if name != "mtp_layers"]
        return differing


NO_FAMILY = Family("", "", (), {})  # of a model that is known by its saved arguments, or by its keys alone


class NoFamilyError(InputError):
    """No family maps this model, though nothing is wrong with it."""
