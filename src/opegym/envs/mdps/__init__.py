"""Environments whose episodes have many steps."""
