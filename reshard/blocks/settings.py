"""One row for each of Megatron's arguments.

A block lists its rows in the order that they are saved. All else follows from them: what is written and read back,
the flags, Megatron Bridge's fields, the names in messages, and which saved arguments reshard knows. A row's class says
how the argument relates to the architecture. Only a `Computed` one needs code.
"""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from reshard.blocks import block_default, flag_forms
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.model import Arch, field_type

Args = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """By itself, a row describes an argument that no architecture decides: it is neither written nor read."""

    argument: str
    field: str = ""  # of Arch, or a block's as "folder.field"
    config_key: str = ""  # what messages call the field in a config.json, if not by the argument's name
    _: KW_ONLY
    flag: flag_forms.FlagForm = flag_forms.usual
    default: Any = None  # that of every release. The flag is left out at this value, since older releases lack it
    provided: bool = False  # Megatron Bridge's providers have a field of this name
    needed: bool = False  # saved arguments that do not give the field describe no model
    kept: bool = False  # a run's own value stands

    def write(self, arch: Arch, computed: Mapping[str, Any]) -> Args:
        """The argument with its value, or nothing."""
        return {}

    def read(self, saved: SavedArgs) -> Fields:
        """The field with its value, or nothing if the saved arguments do not give it."""
        return iter(())

    def is_provided(self, value: Any) -> bool:
        return self.provided and value is not None


class Computed(Setting):
    """The block's `computed_args` gives its value, if it has one, and `computed_fields` reads it back."""

    def write(self, arch: Arch, computed: Mapping[str, Any]) -> Args:
        if self.argument not in computed:
            return {}
        return {self.argument: computed[self.argument]}


class Copied(Setting):
    """The argument has the field's value."""

    def write(self, arch: Arch, computed: Mapping[str, Any]) -> Args:
        return {self.argument: arch.get(self.field)}

    def read(self, saved: SavedArgs) -> Fields:
        if saved.given(self.argument):
            yield self.field, saved.of_type(self.argument, field_type(self.field))


class Dimension(Copied):
    """A size or a count, of which a saved 0 says nothing."""

    def read(self, saved: SavedArgs) -> Fields:
        if size := saved.count(self.argument):
            yield self.field, size


class UnlessDefault(Setting):
    """A block's own field, which is left out while it has the block's default. Older releases then load the model."""

    def write(self, arch: Arch, computed: Mapping[str, Any]) -> Args:
        value = arch.get(self.field)
        if value == block_default(self.field):
            return {}
        return {self.argument: value}

    def read(self, saved: SavedArgs) -> Fields:
        if not saved.given(self.argument):
            return
        value_type = field_type(self.field)
        if value_type is float:  # some are bounds, which lie below zero
            yield self.field, saved.signed(self.argument)
        else:
            yield self.field, saved.of_type(self.argument, value_type)

    def is_provided(self, value: Any) -> bool:
        return super().is_provided(value) and value != block_default(self.field)


@dataclass(frozen=True, kw_only=True)
class Nullable(Setting):
    """A number that Megatron saves as None where the feature is off."""

    off: float | None  # the field's value then

    def write(self, arch: Arch, computed: Mapping[str, Any]) -> Args:
        value = arch.get(self.field)
        return {self.argument: None if value == self.off else value}

    def read(self, saved: SavedArgs) -> Fields:
        if self.argument not in saved:
            return
        reader = saved.count if field_type(self.field) is int else saved.number
        yield self.field, reader(self.argument) or self.off


@dataclass(frozen=True, kw_only=True)
class Always(Setting):
    """An argument that is written with one value, and not read back."""

    value: Any

    def write(self, arch: Arch, computed: Mapping[str, Any]) -> Args:
        return {self.argument: self.value}


class OnlyValue(Always):
    """The block computes this value alone, so a run that saved another is refused."""

    def read(self, saved: SavedArgs) -> Fields:
        if saved.given(self.argument) and saved.raw(self.argument) != self.value:
            raise saved.unsupported(self.argument, f"every family that has it uses {self.value!r}")
        return iter(())


@dataclass(frozen=True, kw_only=True)
class Chooses(Always):
    """The value that chooses the block, of an argument that is otherwise refused."""

    synonyms: tuple[str, ...] = ()

    def matches(self, saved: SavedArgs) -> bool:
        return saved.raw(self.argument) in (self.value, *self.synonyms)


def write_all(settings: Iterable[Setting], arch: Arch, computed: Mapping[str, Any]) -> Args:
    """The arguments of these rows, in their order. `computed` has the values of the `Computed` ones."""
    args: Args = {}
    for setting in settings:
        args |= setting.write(arch, computed)
    if unlisted := computed.keys() - args.keys():  # dropping one would save another model
        raise LookupError(f"No row is declared for {', '.join(sorted(unlisted))}.")
    return args


def read_all(settings: Iterable[Setting], saved: SavedArgs) -> Fields:
    for setting in settings:
        yield from setting.read(saved)


def provide_all(settings: Iterable[Setting], args: Mapping[str, Any]) -> Args:
    """Those of the arguments that a Megatron Bridge provider takes as they are."""
    names = [setting.argument for setting in settings if setting.is_provided(args.get(setting.argument))]
    return {name: args[name] for name in names}
