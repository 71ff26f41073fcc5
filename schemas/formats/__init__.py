"""The formats that users write: chains, kerf workflows, policies, simulation tasks and chain tests."""
