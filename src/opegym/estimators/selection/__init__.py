"""Choosing from the log alone: an estimator's parameters, and `auto`."""
