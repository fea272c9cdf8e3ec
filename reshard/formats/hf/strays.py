"""Put back the keys that save_pretrained has misplaced.

transformers undoes its renames as it saves, and several of its versions do so wrongly. Most of their mistakes repeat,
add or lose the modules that only hold other modules. A family lists the rest, as its `resaved`.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

from reshard.checkpoint.checkpoint import Description
from reshard.containers.sharded import Arrays
from reshard.families.renames import renamed
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.in_memory import state_dict
from reshard.formats.hf.keys import entries, other_entries

_HOLDERS = re.compile(r"^((model|language_model|backbone)(\.|$))+")


def put_back(model: Description, arrays: Arrays) -> Arrays:
    """The arrays, with each stray one under a key that the family knows. One that has a rival stays where it is."""
    return _in_known_modules(model, _as_released(model, arrays))


def _as_released(model: Description, arrays: Arrays) -> Arrays:
    return _moved(arrays, {key: renamed(key, model.family.resaved) for key in arrays})


def _in_known_modules(model: Description, arrays: Arrays) -> Arrays:
    """Whole modules move, so that a weight's scales go with it."""
    usual = _modules(entries(model.family, model.arch))
    known = usual | _modules(itertools.chain(other_entries(model.family, model.arch), state_dict(model)))
    homes: dict[str, str] = {}
    for module in known:
        homes.setdefault(_bare(module), module)
    stored = {_module(key) for key in arrays}
    in_doubt = _repeated(map(_bare, usual)) | _repeated(map(_bare, stored)) | {""}

    keys = {}
    for key in arrays:
        module = _module(key)
        bare = _bare(module)
        if module not in known and bare in homes and bare not in in_doubt:
            keys[key] = homes[bare] + key.removeprefix(module)
    return _moved(arrays, keys)


def _moved(arrays: Arrays, keys: dict[str, str]) -> Arrays:
    """The arrays under these new keys, but for those that would then share one."""
    shared = _repeated(keys.get(key, key) for key in arrays)
    allowed = {old: new for old, new in keys.items() if new not in shared}
    return {allowed.get(key, key): array for key, array in arrays.items()}


def _modules(spelling: Iterable[Entry]) -> dict[str, None]:
    return dict.fromkeys(_module(entry.key) for entry in spelling)


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _bare(module: str) -> str:
    return _HOLDERS.sub("", module)


def _repeated(names: Iterable[str]) -> set[str]:
    return {name for name, count in Counter(names).items() if count > 1}
