"""Playing Gymnasium environments that have no model, by calling their `step`."""
