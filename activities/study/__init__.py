"""Studies: the loop that runs their trials, and the methods that choose and interpret them."""
