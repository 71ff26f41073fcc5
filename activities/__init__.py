"""Everything that touches the world: models, tools and the value store."""
