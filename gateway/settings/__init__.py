"""The settings, and how the file, the environment and the flags become them."""
