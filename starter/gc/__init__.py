"""`chainwright gc`: deletes old runs from Temporal, and then everything in the store that no remaining run uses."""
