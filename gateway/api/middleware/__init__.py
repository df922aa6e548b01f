"""ASGI middleware around every route, a plugin's included."""
