"""The contract as tests: `pytest --pyargs anyshard.testing.conformance --backend NAME`."""
