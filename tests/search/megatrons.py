"""The two releases that judge a draw."""

import contextlib
import functools

import reshard
from tests.oracle.judge import Judge
from tests.oracle.trainer import Trainer
from tests.search import draws
from tests.search.judge import IDS


class Newest(contextlib.ExitStack):
    """Megatron-LM 0.21. It loads our output with the flags of `reshard args` alone."""

    mtp_module = "mtp_model_layer"

    def __init__(self, folder):
        super().__init__()
        for spec in ("local", "te"):
            (folder / spec).mkdir()
        self._trainer = functools.cache(lambda spec: self.enter_context(Trainer(spec, folder / spec)))

    def __call__(self, draw, layout, source, outputs):
        if source:
            flags, actions = reshard.args(source).flags, []
        else:
            flags = [*draws.flags(draw.args | draws.layout_args(layout)), "--bf16"]
            actions = [("randomise",), ("invent",)]
            flags += ["--use-distributed-optimizer"] * draw.optimizer
        flags += ["--no-save-optim"] * (not draw.optimizer)
        forms = {"named": "fully_reshardable", "torch_dist": "default", "torch": "ranks"}
        actions += [("save", forms[form], path) for form, path in outputs.items() if form in forms]
        actions += [("logits", IDS, outputs["logits"])] * (draw.spec == "local")
        self._trainer(draw.spec).run(draws.ranks(layout), flags, *actions)


class Oldest(contextlib.ExitStack):
    """megatron-core 0.16.1, which has no Megatron-LM. It builds the model from the arguments that the save holds."""

    mtp_module = "transformer_layer"

    def __init__(self, folder):
        super().__init__()
        overlays = {"local": [], "te": ["transformer-engine"]}
        self._judge = functools.cache(lambda spec: self.enter_context(Judge("drawn", overlays[spec], folder / spec)))

    def __call__(self, draw, layout, source, outputs):
        job = {"args": draw.args, "layout": layout, "spec": draw.spec, "source": source, "outputs": outputs, "ids": IDS}
        self._judge(draw.spec).ask(job | {"world": draws.ranks(layout)})
