"""The benchmark that devtools/bench runs. See docs/testing.md."""
