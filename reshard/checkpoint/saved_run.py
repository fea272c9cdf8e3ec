"""The settings that a Megatron run saved beside its weights, and what they show of who saved them."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.containers.unpickle import fields
from reshard.errors import InputError


class Saver(enum.Enum):
    """Where a checkpoint's architecture is recorded, which tells the kind of tool that saved it."""

    MEGATRON_LM = enum.auto()  # in full args, as Megatron-LM, slime, ms-swift 3 and reshard save them
    BRIDGE = enum.auto()  # as the class and fields of a model in run_config.yaml
    OTHER = enum.auto()  # nowhere: ms-swift 4, Megatron's vision converter, or another framework


class SavedRun(NamedTuple):
    """It is empty for a checkpoint that has no settings."""

    args: Mapping[str, Any] = {}  # under Megatron-LM's names. Where the args describe no model, run_config.yaml's too
    run_config: Mapping[str, Any] | None = None  # the whole document
    # The model of a run_config.yaml that lies beside full args, under the same names. Only it shows what a script set.
    run_config_args: Mapping[str, Any] = {}
    run_config_fault: str = ""  # why that file cannot be read, where the args describe the model without it

    @property
    def has_architecture(self) -> bool:
        return "num_layers" in self.args

    @property
    def drops_extra_state(self) -> bool:
        """Whether it leaves the modules' empty _extra_state out of a torch_dist save, and asks for none in a load."""
        name = "ckpt_drop_redundant_extra_state"
        return bool(self.args.get(name, self.section_if_any("checkpoint").get(name)))

    @property
    def saver(self) -> Saver:
        if "_target_" in self.args:
            return Saver.BRIDGE
        if self.has_architecture:
            return Saver.MEGATRON_LM
        return Saver.OTHER

    def section(self, name: str) -> dict[str, Any]:
        """One section of run_config.yaml, for a caller that cannot do without what a damaged file may say."""
        if self.run_config_fault:
            raise InputError(self.run_config_fault)
        return self.section_if_any(name)

    def section_if_any(self, name: str) -> dict[str, Any]:
        """The same, where the args can stand in. It is empty for a file that is absent or damaged."""
        return fields(fields(self.run_config).get(name))
