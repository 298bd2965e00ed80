//go:build !v5

package main

import "github.com/pion/webrtc/v4"

var dtlsFeatures = []string{"dtls-1.2-only"}

// Version 4 has nothing newer.
func limitToDTLS12(*webrtc.SettingEngine) {}
