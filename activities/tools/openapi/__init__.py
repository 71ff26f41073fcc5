"""OpenAPI 3 services as providers."""
