"""Policy Convolution, and the action embeddings that it rests on."""
