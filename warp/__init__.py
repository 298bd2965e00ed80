"""WebRTC set-up in one round trip."""
