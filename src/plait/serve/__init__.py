"""A graph as an HTTP service, with an inspector. `serve` runs it, and `create_app` gives the ASGI app."""

from plait.errors import needs_extra

with needs_extra("serve"):
    from plait.serve.app import App, Limits, create_app
    from plait.serve.server import serve

__all__ = ["App", "Limits", "create_app", "serve"]
