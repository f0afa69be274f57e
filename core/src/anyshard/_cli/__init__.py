"""The `anyshard` command."""
