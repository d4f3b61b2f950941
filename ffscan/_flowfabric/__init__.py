"""FlowFabric: its key layout, its rules for indexes, and the two scanners that work on them."""
