"""OpenAPI 3 services as tool providers."""
