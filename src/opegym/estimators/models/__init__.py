"""What is fitted to a log: rewards, action values and the behavior policy."""
