"""What follows the forward and backward passes of a model that `wrap` made."""
