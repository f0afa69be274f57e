"""`wrap`, and the module that it returns."""
