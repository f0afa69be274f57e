"""An exponential moving average of parameters, kept on shards or in a second model."""
