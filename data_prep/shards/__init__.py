"""The stored format of a data set. data_prep/README.md describes it."""
