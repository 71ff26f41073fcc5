"""A simulation task's evidence as a page, and checking evidence that was exported."""
