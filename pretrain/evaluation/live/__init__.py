"""`evaluation.every`: evaluate a run's steps while it trains. `runs/backlog.py` keeps the list."""
