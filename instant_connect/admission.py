"""A released import path of what is now in `instant_connect.tickets`."""

from instant_connect.tickets.admission import Admission, Capacity, Expected

__all__ = ["Admission", "Capacity", "Expected"]
