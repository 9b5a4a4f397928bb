"""Plans each step: who runs, and in which KV blocks. It has no tensors and no clock."""
