"""Estimators for episodes of many steps, and learning a policy from them."""
