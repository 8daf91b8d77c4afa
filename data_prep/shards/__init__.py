"""The stored format of a data set. docs/shards.md describes it."""
