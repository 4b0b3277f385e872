"""The lightning front door."""
