"""Tells users what lives where."""
