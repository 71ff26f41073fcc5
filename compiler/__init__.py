"""Turns definitions and policies into the records that the engine runs. It uses neither Temporal nor the network."""
