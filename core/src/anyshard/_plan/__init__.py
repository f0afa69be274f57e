"""From the settings of `wrap` and a model's structure to a plan. Nothing here has a side effect."""
