"""What the end-to-end suites and the benchmark are built from. See docs/testing.md."""
