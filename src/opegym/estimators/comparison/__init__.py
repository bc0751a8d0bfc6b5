"""Comparing two estimates on one log."""
