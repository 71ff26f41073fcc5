"""`gc`: deleting old runs, and then what no remaining run reaches in the store."""
