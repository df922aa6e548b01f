"""The runner's sequences: what they hold, how they are reused, and how they go back."""
