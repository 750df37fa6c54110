"""The same workloads in Plait and in its rivals."""
