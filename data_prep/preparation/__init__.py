"""The steps of `prepare`: divide the inputs into tasks, tokenize each, and join the results."""
