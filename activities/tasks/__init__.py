"""What a simulation task does: its order, its plan and the stages of its rounds."""
