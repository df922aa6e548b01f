"""Finding, loading and calling plugins, and attributing their errors."""
