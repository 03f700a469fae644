"""Views -> charts and page."""
