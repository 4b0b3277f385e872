"""One offloader each for optimizer state, gradients, activations and weights, and what they share."""
