"""One module for each family of file formats. `reader` chooses among them."""
