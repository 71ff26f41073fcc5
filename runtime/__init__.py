"""What a process needs: settings, project files, the value store, the Temporal connection and telemetry."""
