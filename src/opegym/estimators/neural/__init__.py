"""Estimators that train neural networks. Only `estimators.py` can be imported without PyTorch."""
