"""Child processes: a pool of warm ones, and the means to end every child together with the worker."""
