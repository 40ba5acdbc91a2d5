"""Plain building blocks that every layer may use."""
