//go:build v5

// For this build, the harness also changes the other files' imports to version 5.

package main

import (
	"github.com/pion/dtls/v4/pkg/protocol"
	"github.com/pion/webrtc/v5"
)

var dtlsFeatures = []string{"dtls-1.2-only", "dtls-1.3", "post-quantum"}

func limitToDTLS12(engine *webrtc.SettingEngine) {
	engine.SetDTLSMaxVersion(protocol.Version1_2)
}
