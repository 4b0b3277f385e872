"""The transformers front door."""
