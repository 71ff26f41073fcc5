"""The adapters that compute simulations, and the code that finds them, checks their requests and runs them."""
