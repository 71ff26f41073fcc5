"""`chainwright eval`: runs cases on real models as a batch, and scores the outputs.

`cases` reads the cases and compares outputs with them, `variants` prepares the workflows and models to compare,
`runner` runs and judges each case, `runs` decides which get another go, and `results` sums them up.
"""
