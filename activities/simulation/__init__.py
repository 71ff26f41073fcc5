"""Simulations: accepting a request, running the stages of its rounds, and the adapters that compute them."""
