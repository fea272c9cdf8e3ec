"""Programs that pass or fail, but take too long for pytest. docs/contributing.md says how to run each."""
