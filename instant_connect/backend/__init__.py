"""The backend protocol, which carries a call between a transceiver and an application."""
