"""How long the commands that move nothing take."""

from benchmarks.harness import GRANITE_LAYOUT, RESHARD, Bench, convert, granite, timed


def run(bench: Bench) -> None:
    sources = {"hf": granite()} | {to: bench.scratch / to for to in ("megatron", "megatron-legacy")}
    for to in ("megatron", "megatron-legacy"):
        timed(convert(granite(), sources[to], to, *GRANITE_LAYOUT))
    commands = {"help": [*RESHARD, "--help"]}
    commands |= {name: [*RESHARD, "inspect", source] for name, source in sources.items()}
    bench.time_commands(commands)
    bench.figure("--help, seconds", bench.median("help"), at_most=0.3)
    for name in sources:
        bench.figure(f"inspect Granite as {name}, seconds", bench.median(name), at_most=0.5)
