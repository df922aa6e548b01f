"""Models: their checked settings, their loading and unloading, and what hooks see of them."""
