"""What programs are written against: flags, signatures, exit statuses and JSON keys."""

import dataclasses
import inspect
import json
import typing

from click.testing import CliRunner

import reshard
from reshard import families
from reshard.api.options import CHOICES
from reshard.cli.app import app
from tests.support import golden

FIELDS = ("sizes", "heads", "rope", "window", "key", "fixed", "only", "dense_first", "shared_experts")


def declared():
    public = {name: getattr(reshard, name) for name in reshard.__all__}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    plug_in = {f"fields.{name}": getattr(families.fields, name) for name in FIELDS}
    plug_in |= {f"names.{name}": getattr(families.names, name) for name in ("mlp", "fused_experts")}
    errors = {name: value for name, value in public.items() if inspect.isclass(value)}
    results = {name: typing.get_type_hints(function)["return"] for name, function in functions.items()}
    return {
        "names": dict.fromkeys([*reshard.__all__, *(f"families.{name}" for name in families.__all__)], True),
        "errors": {name: [kind.exit_status, issubclass(kind, reshard.ReshardError)] for name, kind in errors.items()},
        "signatures": {k: _signature(v) for k, v in (functions | plug_in | {"Family": families.Family}).items()},
        "results": {k: {field.name: True for field in dataclasses.fields(v)} for k, v in results.items()},
        "flags": {name: _flags(command) for name, command in ({"": app} | app.commands).items()},
        "choices": {name: {str(value): value == values[0] for value in values} for name, values in CHOICES.items()},
    }


def _signature(function):
    found = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is parameter.VAR_KEYWORD and (unpacked := typing.get_args(parameter.annotation)):
            found |= dict.fromkeys(unpacked[0].__annotations__, "keyword")
            continue
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        default = default if len(default) < 30 else "optional"  # such as a marker object
        found[name] = f"{'keyword' if parameter.kind is parameter.KEYWORD_ONLY else position}: {default}"
    return found


def _flags(command):
    described = [parameter.to_info_dict() for parameter in command.params]
    kept = ("required", "multiple", "is_flag", "default")
    return {flag: " ".join(str(info.get(key)) for key in kept) for info in described for flag in info["opts"]}


def printed(folder, forward):
    """The keys, at every depth, of what each command prints. `forward` picks the commands that run models."""
    source, target = golden.unpack("mixtral_tp2ep2", folder), folder / "out"
    hf, layout = source / "hf", ["--to", "megatron", "--ep", 2]
    (folder / "data.jsonl").write_text('{"input_ids": [3, 4, 5, 6]}\n')
    commands = {
        "convert": ["convert", hf, target, *layout],
        "plan": ["plan", hf, *layout, "--nodes", 2],
        "inspect": ["inspect", target],
        "verify": ["verify", hf, target],
        "args": ["args", target],
        "cast": ["convert", hf, folder / "fp8", "--to", "hf", "--dtype", "fp8"],
        "diff": ["diff", hf, folder / "fp8"],
        "refusal": ["clean", target],
    }
    if forward:
        commands = {
            "convert": [*commands["convert"], "--verify", "forward"],
            "eval": ["eval", hf, "--data", folder / "data.jsonl"],
        }
    found = {}
    for name, words in commands.items():
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        found[name] = {"exit status": result.exit_code, **_keys(json.loads(result.stdout))}
    return found | {"reshard.json": _keys(json.loads((target / "reshard.json").read_text()))}


def _keys(value):
    if isinstance(value, list):
        return _keys(value[0]) if value else {}
    return {key: _keys(inner) for key, inner in value.items()} if isinstance(value, dict) else {}


def lost(then, now, place=""):
    """What was released, and is now gone or changed. Additions are free, and so is making an argument optional."""
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return [] if then == now or _no_longer_required(then, now, place) else [f"{place} was {then!r}, and is {now!r}"]
    return [found for key, value in then.items() for found in lost(value, now.get(key), f"{place}/{key}")]


def _no_longer_required(then, now, place):
    if place.startswith("/signatures/"):
        return now == then.replace("required", "None")
    return place.startswith("/flags/") and then.startswith("True ") and now == then.replace("True", "False", 1)
