"""The keys under which a target holds each weight's state, by name."""

import functools
from collections.abc import Callable, Iterable
from typing import Protocol

from reshard.checkpoint.optimizer import MASTER, algorithm_of, is_state, roles_of
from reshard.checkpoint.target import Contents
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.algorithms import algorithms_of
from reshard.formats.megatron.optimizer.roles import NAME, PLAIN_MASTER, is_buffer
from reshard.pieces import PADDING
from reshard.sharding import Param


class KeyedParam(Protocol):
    """A parameter, between the prefix of its key and that of its logical tensors."""

    @property
    def prefix(self) -> str: ...
    @property
    def param(self) -> Param: ...
    @property
    def logical(self) -> str: ...


class StateKeys:
    def __init__(self, contents: Contents) -> None:
        self._tensors = contents.tensors
        self._algorithms = algorithms_of(contents.training.settings if contents.training else {})
        self._prefixes = functools.cache(self._prefixes_of)

    def of(self, weight: str) -> dict[str, str]:
        """For each role that a logical tensor has, what comes before its parameter's key."""
        return self._prefixes(roles_of(weight, self._tensors))

    def _prefixes_of(self, roles: tuple[str, ...]) -> dict[str, str]:
        names = dict(NAME)
        if not self._algorithms.distributed or algorithm_of(roles) != self._algorithms.rest:
            names[MASTER] = PLAIN_MASTER
        return {role: f"optimizer.state.{names[role]}." for role in roles}

    def stays_stacked(self, slots: Callable[[bool], Iterable[KeyedParam]], stacked: bool, is_free: bool) -> bool:
        """Megatron loads no array with holes. So where only some layers are frozen, each needs keys of its own."""
        if all(is_state(name) or is_buffer(name) or name + MASTER in self._tensors for name in self._tensors):
            return stacked
        partly = self._partly_trained(slots(stacked))
        if partly and stacked and is_free:
            stacked = False
            partly = self._partly_trained(slots(stacked))
        if partly:
            raise InputError(
                f"Only a part of {partly} was trained, and Megatron loads the state of all of a key or of none. To "
                "convert the weights alone, give --optimizer drop."
            )
        return stacked

    def _partly_trained(self, slots: Iterable[KeyedParam]) -> str | None:
        """A key that joins or stacks tensors whose roles differ, if any."""
        first: dict[str, tuple[str, ...]] = {}
        for slot in slots:
            key = slot.prefix + slot.param.name
            for tensor in {strip.tensor for strip in slot.param.strips} - {PADDING}:
                roles = roles_of(slot.logical + tensor, self._tensors)
                if first.setdefault(key, roles) != roles:
                    return key
        return None
