"""The transceiver: it ends WebRTC, and speaks a WebSocket protocol to ordinary backends."""
