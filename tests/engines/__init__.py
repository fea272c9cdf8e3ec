"""vLLM, SGLang and transformers load what reshard writes. docs/contributing/engines.md says which parts are real.

The fixtures `vllm` and `sglang` are judges, and `engine` is each of them in turn. `loader` is those and transformers.

    engine.load(folder)                         a strict load: no key is unread, and no parameter is unfilled
    engine.judge(folder, against=twin)          the same, and its logits against transformers' on `twin`
    engine.judge(folder, dtype="bfloat16")      other keywords are the engine's own arguments
    vllm.judge(base, lora=peft, against=merged) an adapter, served without merging
    engine.load_parts(folder)                   a strict load of the vision tower and the MTP draft model too

Each gives a `verdict.Verdict`. Write `assert verdict.outcome == MATCHES, verdict`, which prints what went wrong.
For a quantised folder, `against` is its `--dtype fp32` conversion. The fixture `wide` makes twins whose widths the
engines accept under every quantisation: `wide("qwen3_moe")`, or `wide("glm4_moe", num_nextn_predict_layers=1)`.

`inside/` runs in the environment of scripts/install-engines, and the tests never import it.
"""
