"""Files that a run gives to models: PDFs, images and text."""
