"""Signalling over HTTP: the server's routes and the client's requests."""
