"""Finding the indexes that name keys which are gone, and taking those names out."""
