"""Value models for episodes whose observations are Markov states."""
