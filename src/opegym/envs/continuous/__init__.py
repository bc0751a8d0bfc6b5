"""Worlds with continuous actions, whose truth has a closed form for linear policies."""
