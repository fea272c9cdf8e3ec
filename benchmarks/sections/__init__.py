"""Each module is one section of the suite, with a function run(bench)."""
