"""The kernel. It knows no engine and no tool; docs/architecture.md is its map."""
