"""A released import path of what is now in `instant_connect.http`."""

from instant_connect.http.bodies import BODY_TIMEOUT
from instant_connect.http.signalling import Authorise, signalling_app

__all__ = ["BODY_TIMEOUT", "Authorise", "signalling_app"]
