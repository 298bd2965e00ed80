"""Reads captures of WebRTC calls, and says where the set-up spent its time or why it failed."""
