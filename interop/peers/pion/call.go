package main

import (
	"errors"
	"log"
	"slices"
	"sync"
	"time"

	"github.com/pion/ice/v4"
	"github.com/pion/logging"
	"github.com/pion/webrtc/v4"
	"github.com/pion/webrtc/v4/pkg/media"
)

const frame = 20 * time.Millisecond

// The code points of TLS groups.
const secp256r1, x25519, x25519MLKEM768 = 0x17, 0x1d, 0x11ec

var opusSilence = []byte{0xf8, 0xff, 0xfe}

// One side of one call, and what it has seen.
type call struct {
	connection *webrtc.PeerConnection
	greeting   string

	mutex    sync.Mutex
	channel  *webrtc.DataChannel
	messages []message
	audio    int
	keylog   []byte
}

func (c *call) settings(uses func(string) bool) webrtc.SettingEngine {
	logs := logging.NewDefaultLoggerFactory()
	logs.DefaultLogLevel = max(logs.DefaultLogLevel, logging.LogLevelInfo)
	logs.Writer = log.Writer()
	engine := webrtc.SettingEngine{LoggerFactory: logs}
	engine.SetNetworkTypes([]webrtc.NetworkType{webrtc.NetworkTypeUDP4})
	engine.SetICEMulticastDNSMode(ice.MulticastDNSModeDisabled)
	engine.SetDTLSKeyLogWriter(c)
	engine.SetLite(uses("lite"))
	engine.EnableSctpSnap(uses("snap"))
	engine.SetDTLSInsecureSkipHelloVerify(!uses("cookie"))
	if uses("p256-only") {
		engine.SetDTLSEllipticCurves(secp256r1)
	} else if uses("post-quantum") {
		// It sends a key share only for the first group, which by default is X25519.
		engine.SetDTLSEllipticCurves(x25519MLKEM768, x25519, secp256r1)
	}
	if uses("dtls-1.2-only") {
		limitToDTLS12(&engine)
	}
	if fork, ok := any(&engine).(spedEngine); ok {
		fork.EnableSped(uses("sped"))
	}
	return engine
}

func open(r request) (*call, error) {
	uses := func(feature string) bool { return slices.Contains(r.Use, feature) }
	c := &call{greeting: r.Greeting}
	var err error
	api := webrtc.NewAPI(webrtc.WithSettingEngine(c.settings(uses)))
	if c.connection, err = api.NewPeerConnection(webrtc.Configuration{}); err != nil {
		return nil, err
	}
	if uses("audio") {
		if err = c.addAudio(); err != nil {
			return nil, err
		}
	}
	c.connection.OnDataChannel(c.adopt)
	if uses("channels") && (r.Negotiated || r.Role == "offerer") {
		var options *webrtc.DataChannelInit
		if r.Negotiated {
			options = &webrtc.DataChannelInit{Negotiated: &r.Negotiated, ID: new(uint16)}
		}
		channel, err := c.connection.CreateDataChannel("interop", options)
		if err != nil {
			return nil, err
		}
		c.adopt(channel)
	}
	return c, nil
}

func (c *call) locked(action func()) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	action()
}

// Write takes a line of the key log.
func (c *call) Write(line []byte) (int, error) {
	c.locked(func() { c.keylog = append(c.keylog, line...) })
	return len(line), nil
}

func (c *call) adopt(channel *webrtc.DataChannel) {
	c.locked(func() { c.channel = channel })
	channel.OnOpen(func() {
		if err := channel.SendText(c.greeting); err != nil {
			log.Print(err)
		}
	})
	channel.OnMessage(func(received webrtc.DataChannelMessage) {
		data := append([]byte{}, received.Data...)
		m := message{Binary: &data}
		if received.IsString {
			text := string(data)
			m = message{Text: &text}
		}
		c.locked(func() { c.messages = append(c.messages, m) })
	})
}

func (c *call) addAudio() error {
	codec := webrtc.RTPCodecCapability{MimeType: webrtc.MimeTypeOpus}
	track, err := webrtc.NewTrackLocalStaticSample(codec, "audio", "interop")
	if err != nil {
		return err
	}
	c.connection.OnTrack(func(remote *webrtc.TrackRemote, _ *webrtc.RTPReceiver) {
		for {
			if _, _, err := remote.ReadRTP(); err != nil {
				return
			}
			c.locked(func() { c.audio++ })
		}
	})
	go func() {
		for c.connection.ConnectionState() != webrtc.PeerConnectionStateClosed {
			// Until the call is up there is nowhere to write to.
			_ = track.WriteSample(media.Sample{Data: opusSilence, Duration: frame})
			time.Sleep(frame)
		}
	}()
	_, err = c.connection.AddTrack(track)
	return err
}

func (c *call) setRemote(kind webrtc.SDPType, sdp string) error {
	return c.connection.SetRemoteDescription(webrtc.SessionDescription{Type: kind, SDP: sdp})
}

func (c *call) describe(description webrtc.SessionDescription, err error) (reply, error) {
	if err != nil {
		return nil, err
	}
	gathered := webrtc.GatheringCompletePromise(c.connection)
	if err = c.connection.SetLocalDescription(description); err != nil {
		return nil, err
	}
	<-gathered
	return reply{"sdp": c.connection.LocalDescription().SDP}, nil
}

func (c *call) send(m message) error {
	var channel *webrtc.DataChannel
	c.locked(func() { channel = c.channel })
	switch {
	case channel == nil:
		return errors.New("there is no channel")
	case m.Text != nil:
		return channel.SendText(*m.Text)
	}
	return channel.Send(*m.Binary)
}

func (c *call) poll() reply {
	state, current := "connecting", c.connection.ConnectionState()
	switch current {
	case webrtc.PeerConnectionStateConnected:
		state = "connected"
	case webrtc.PeerConnectionStateFailed, webrtc.PeerConnectionStateClosed:
		state = "failed"
	}
	status := reply{"state": state, "detail": "the connection is " + current.String()}
	c.locked(func() {
		status["messages"], status["audio"], status["keylog"] = c.messages, c.audio, string(c.keylog)
		c.messages = nil
	})
	return status
}
