"""The prepared optimizer: a torch optimizer that steps this rank's pieces."""
