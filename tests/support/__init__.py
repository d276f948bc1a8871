"""What tests, and the tools that run the same suites at length, are built from."""
