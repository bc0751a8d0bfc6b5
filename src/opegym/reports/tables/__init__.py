"""Tables for people. `table` sets one in each format; the other files fill one with results."""
