"""What can be done with the keys of a walk. No job decides whether a slot is done."""
