"""Estimators for bandits only."""
