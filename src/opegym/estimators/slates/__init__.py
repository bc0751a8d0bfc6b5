"""Estimators for slates and rankings."""
