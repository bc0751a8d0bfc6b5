"""Known answers: `suite` tests any estimator against them, and `examples` shows the built-in ones."""
