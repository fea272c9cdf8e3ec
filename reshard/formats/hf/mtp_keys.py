"""Which keys lie under a model's MTP layers, whatever those layers hold."""

import re
from collections.abc import Collection

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.unknown_keys import MTP_KEY
from reshard.config import ModelConfig
from reshard.families.family import Family, Prefixes
from reshard.formats.hf.keys import MTP_COPIES

_OF_MTP = re.compile("mtp|nextn")  # in a key of a config


def mtp_keys(model: Description, keys: Collection[str]) -> set[str]:
    """Those in a module that is named for MTP, and those of MTP layers that are numbered on from the decoder's."""
    found = {key for key in keys if "mtp" in key and MTP_KEY.search(key)}
    if _may_have_mtp(model):
        for prefixes in model.family.prefixes:
            found.update(_past_the_decoder(model, prefixes, keys))
    return found


def _may_have_mtp(model: Description) -> bool:
    """Whether the family has MTP layers, or the config declares some."""
    settings = ModelConfig(model.config).language
    return "mtp.proj" in model.family.names or any(_OF_MTP.search(name) and settings[name] for name in settings)


def layer_pattern(prefixes: Prefixes) -> re.Pattern[str]:
    """Matches a layer's prefix, and the name of the module that follows it."""
    before, _, after = prefixes.layer.partition("{layer}")
    number = "(?P<number>[0-9]{1,9})"
    return re.compile(f"{re.escape(prefixes.fill(before))}{number}{re.escape(after)}(?P<module>[^.]+)")


def layer_modules(family: Family) -> set[str]:
    """The modules that a decoder layer of this family may have, in any spelling."""
    modules = set()
    for names in (family.names, *family.other_names):
        for name, named in names.items():
            if not name.startswith("mtp.") and name not in MTP_COPIES:
                key = named if isinstance(named, str) else named.key
                modules.add(key.partition(".")[0])
    return modules


def _past_the_decoder(model: Description, prefixes: Prefixes, keys: Collection[str]) -> list[str]:
    """The keys of the layers after the config's last, unless the first of them may be a layer of the decoder.

    A config that counts too few layers must not cost the model its last ones.
    """
    first = model.arch.layers
    usual = layer_modules(model.family)
    in_first = set()
    past = []
    for match in filter(None, map(layer_pattern(prefixes).match, keys)):
        number = int(match["number"])
        if number < first:
            usual.add(match["module"])
            continue
        past.append(match.string)
        if number == first:
            in_first.add(match["module"])
    return past if in_first - usual else []
