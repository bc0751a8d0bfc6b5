"""Slates and rankings. A slate is an episode: each step fills one slot, from the top, with one item."""
