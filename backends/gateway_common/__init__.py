"""What the built-in backends have in common. It is not a plugin."""
