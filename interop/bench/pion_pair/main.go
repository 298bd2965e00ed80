// Pion doing the work of `warp bench setup`, `throughput` and `memory`: both ends of each call in
// this process, on one core, over loopback, with SNAP and the hybrid group. It prints one figure.
package main

import (
	"fmt"
	"log"
	"net"
	"os"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/pion/ice/v4"
	"github.com/pion/webrtc/v4"
)

const x25519MLKEM768, secp256r1 = 0x11ec, 0x17
const messageSize, highWater = 16 << 10, 256 << 10

type end struct {
	connection *webrtc.PeerConnection
	channel    *webrtc.DataChannel
	writable   chan struct{}
	received   chan int
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func newEnd() *end {
	var engine webrtc.SettingEngine
	engine.SetNetworkTypes([]webrtc.NetworkType{webrtc.NetworkTypeUDP4})
	engine.SetICEMulticastDNSMode(ice.MulticastDNSModeDisabled)
	engine.SetIncludeLoopbackCandidate(true)
	engine.SetIPFilter(net.IP.IsLoopback)
	engine.EnableSctpSnap(true)
	engine.SetDTLSInsecureSkipHelloVerify(true)
	engine.SetDTLSEllipticCurves(x25519MLKEM768, secp256r1)
	api := webrtc.NewAPI(webrtc.WithSettingEngine(engine))
	e := &end{writable: make(chan struct{}, 1), received: make(chan int, 1)}
	e.connection = must(api.NewPeerConnection(webrtc.Configuration{}))
	negotiated := true
	options := &webrtc.DataChannelInit{Negotiated: &negotiated, ID: new(uint16)}
	e.channel = must(e.connection.CreateDataChannel("", options))
	wake := func() {
		select {
		case e.writable <- struct{}{}:
		default:
		}
	}
	e.channel.OnOpen(wake)
	e.channel.SetBufferedAmountLowThreshold(highWater / 2)
	e.channel.OnBufferedAmountLow(wake)
	e.channel.OnMessage(func(m webrtc.DataChannelMessage) { e.received <- len(m.Data) })
	return e
}

func (e *end) describe(description webrtc.SessionDescription, to *end) {
	gathered := webrtc.GatheringCompletePromise(e.connection)
	check(e.connection.SetLocalDescription(description))
	<-gathered
	check(to.connection.SetRemoteDescription(*e.connection.LocalDescription()))
}

func (e *end) greet(to *end) {
	<-e.writable
	check(e.channel.Send([]byte("hello")))
	<-to.received
}

func call() (*end, *end) {
	a, b := newEnd(), newEnd()
	a.describe(must(a.connection.CreateOffer(nil)), b)
	b.describe(must(b.connection.CreateAnswer(nil)), a)
	a.greet(b)
	b.greet(a)
	return a, b
}

// Milliseconds of CPU for each call.
func setup() float64 {
	const calls = 100
	run := func(count int) time.Duration {
		for range count {
			a, b := call()
			check(a.connection.Close())
			check(b.connection.Close())
		}
		var usage syscall.Rusage
		check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := run(10)
	return (run(calls) - before).Seconds() * 1000 / calls
}

// Megabytes a second.
func throughput() float64 {
	a, b := call()
	go func() {
		for message := make([]byte, messageSize); a.channel.Send(message) == nil; {
			if a.channel.BufferedAmount() > highWater {
				<-a.writable
			}
		}
	}()
	received, start := 0, time.Now()
	for time.Since(start) < 3*time.Second {
		received += <-b.received
	}
	return float64(received) / time.Since(start).Seconds() / 1e6
}

// Resident KiB for each end.
func memory() float64 {
	const calls = 100
	var held []*end
	hold := func(count int) int {
		for range count {
			a, b := call()
			held = append(held, a, b)
		}
		debug.FreeOSMemory()
		var size, pages int
		must(fmt.Sscan(string(must(os.ReadFile("/proc/self/statm"))), &size, &pages))
		return pages * os.Getpagesize()
	}
	before := hold(20)
	grown := hold(calls) - before
	runtime.KeepAlive(held)
	return float64(grown) / (2 * calls) / 1024
}

func main() {
	runtime.GOMAXPROCS(1)
	measures := map[string]func() float64{"setup": setup, "throughput": throughput, "memory": memory}
	fmt.Println(measures[os.Args[1]]())
}
