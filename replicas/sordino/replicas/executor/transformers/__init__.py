"""Any other decoder-only model: transformers' own code, with our attention and linear layers."""
