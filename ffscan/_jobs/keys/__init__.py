"""Listing the selected keys: as pages, as a plain iterator, or on a schedule."""
