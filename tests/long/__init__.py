"""Programs that pass or fail, but take too long for pytest. docs/contributing/testing.md says how to run each."""
