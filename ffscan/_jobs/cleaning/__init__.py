"""Deleting the selected keys, or making them expire."""
