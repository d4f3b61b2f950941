"""Adding the selected keys up."""
