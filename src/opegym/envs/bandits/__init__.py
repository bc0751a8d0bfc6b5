"""Contextual bandits: environments whose episodes have one step."""
