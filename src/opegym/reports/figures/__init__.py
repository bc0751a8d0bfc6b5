"""Whole figures: `plots` in a `layout`."""
