"""Tells users what lives where, and where the time goes."""
