"""The target's whole distribution of returns: its CDF, quantiles, CVaR and variance."""
