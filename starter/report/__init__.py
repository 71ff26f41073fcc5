"""`chainwright report`: renders a simulation's evidence as a page, and checks evidence that was exported."""
