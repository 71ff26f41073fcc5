"""What both workers and clients need: the project, its settings, the store, the Temporal client and telemetry."""
