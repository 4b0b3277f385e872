"""The accelerate front door."""
