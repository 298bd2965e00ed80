//! One side of one call, and what it has seen.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use std::{mem, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use str0m::change::{SdpAnswer, SdpOffer, SdpPendingOffer};
use str0m::channel::{ChannelConfig, ChannelId};
use str0m::config::DtlsVersion;
use str0m::media::{Direction, Frequency, MediaKind, MediaTime, Mid};
use str0m::net::{Protocol, Receive};
use str0m::{Candidate, Event, Input, Output, Rtc};

use crate::{Result, Wake};

const FRAME: Duration = Duration::from_millis(20);
const SAMPLES_PER_FRAME: u64 = 960;
const OPUS_SILENCE: [u8; 3] = [0xf8, 0xff, 0xfe];

pub struct Call {
    rtc: Rtc,
    socket: Arc<UdpSocket>,
    greeting: String,
    pending: Option<SdpPendingOffer>,
    /// What the first description is to add.
    new_channel: Option<ChannelConfig>,
    new_audio: bool,
    channel: Option<ChannelId>,
    track: Option<Mid>,
    next_frame: Instant,
    frames_sent: u64,
    failure: Option<String>,
    messages: Vec<Value>,
    audio: u64,
}

/// Passes on what the socket receives, for as long as the call holds it too.
fn listen(socket: Arc<UdpSocket>, wakes: Sender<Wake>) -> Result<()> {
    let destination = socket.local_addr()?;
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    thread::spawn(move || {
        let mut buffer = [0; 65536];
        while Arc::strong_count(&socket) > 1 {
            if let Ok((size, source)) = socket.recv_from(&mut buffer) {
                let payload = buffer[..size].to_vec();
                let _ = wakes.send(Wake::Datagram { source, destination, payload });
            }
        }
    });
    Ok(())
}

impl Call {
    pub fn open(request: &Value, wakes: Sender<Wake>) -> Result<Self> {
        let uses = |name| request["use"].as_array().is_some_and(|on| on.contains(&json!(name)));
        let newest = uses("dtls-1.3") && !uses("dtls-1.2-only");
        let mut rtc = Rtc::builder()
            .set_ice_lite(uses("lite"))
            .set_snap_enabled(uses("snap"))
            .set_dtls_version(if newest { DtlsVersion::Auto } else { DtlsVersion::Dtls12 })
            .clear_codecs()
            .enable_opus(true, false)
            .build(Instant::now());
        let socket = Arc::new(UdpSocket::bind((request["ip"].as_str().ok_or("no ip")?, 0))?);
        rtc.add_local_candidate(Candidate::host(socket.local_addr()?, "udp")?);
        listen(socket.clone(), wakes)?;
        let negotiated = request["negotiated"] == true;
        let opens = uses("channels") && (negotiated || request["role"] == "offerer");
        Ok(Self {
            rtc,
            socket,
            greeting: request["greeting"].as_str().unwrap_or_default().into(),
            pending: None,
            new_channel: opens.then(|| ChannelConfig {
                label: "interop".into(),
                negotiated: negotiated.then_some(0),
                ..Default::default()
            }),
            new_audio: uses("audio"),
            channel: None,
            track: None,
            next_frame: Instant::now(),
            frames_sent: 0,
            failure: None,
            messages: Vec::new(),
            audio: 0,
        })
    }

    pub fn offer(&mut self, restart: bool) -> Result<String> {
        let mut change = self.rtc.sdp_api();
        if restart {
            change.ice_restart(true);
        } else if self.new_audio {
            let direction = Direction::SendRecv;
            self.track = Some(change.add_media(MediaKind::Audio, direction, None, None, None));
        }
        if let Some(config) = self.new_channel.take() {
            change.add_channel_with_config(config);
        }
        let (offer, pending) = change.apply().ok_or("there is nothing to offer")?;
        self.pending = Some(pending);
        Ok(offer.to_sdp_string())
    }

    pub fn answer(&mut self, sdp: &str) -> Result<String> {
        let answer = self.rtc.sdp_api().accept_offer(SdpOffer::from_sdp_string(sdp)?)?;
        if let Some(config) = self.new_channel.take() {
            self.rtc.direct_api().create_data_channel(config);
        }
        Ok(answer.to_sdp_string())
    }

    pub fn accept(&mut self, sdp: &str) -> Result<()> {
        let pending = self.pending.take().ok_or("no offer is pending")?;
        Ok(self.rtc.sdp_api().accept_answer(pending, SdpAnswer::from_sdp_string(sdp)?)?)
    }

    pub fn send(&mut self, message: &Value) -> Result<()> {
        let mut channel = self.channel.and_then(|id| self.rtc.channel(id)).ok_or("no channel")?;
        let taken = match message["binary"].as_str() {
            Some(binary) => channel.write(true, &BASE64_STANDARD.decode(binary)?)?,
            None => channel.write(false, message["text"].as_str().ok_or("no text")?.as_bytes())?,
        };
        Ok(taken.then_some(()).ok_or("the send buffer is full")?)
    }

    pub fn poll(&mut self) -> Value {
        let state = match self.failure {
            Some(_) => "failed",
            None if self.rtc.is_connected() => "connected",
            None => "connecting",
        };
        let messages = mem::take(&mut self.messages);
        json!({"state": state, "detail": self.failure, "messages": messages, "audio": self.audio})
    }

    pub fn receive(&mut self, source: SocketAddr, destination: SocketAddr, payload: &[u8]) {
        if destination != self.socket.local_addr().expect("it is bound") {
            return; // It is for the previous call.
        }
        match Receive::new(Protocol::Udp, source, destination, payload) {
            Err(error) => eprintln!("unreadable datagram: {error}"),
            Ok(datagram) => {
                if let Err(error) = self.rtc.handle_input(Input::Receive(Instant::now(), datagram))
                {
                    self.fail(error.to_string());
                }
            }
        }
    }

    /// Does all that is due, and returns the time until more is.
    pub fn advance(&mut self) -> Duration {
        match self.drive() {
            Ok(deadline) => deadline.saturating_duration_since(Instant::now()),
            Err(error) => {
                self.fail(error.to_string());
                Duration::MAX
            }
        }
    }

    /// str0m wants its output drained after every change.
    fn drive(&mut self) -> Result<Instant> {
        self.drain()?;
        self.speak()?;
        self.drain()?;
        self.rtc.handle_input(Input::Timeout(Instant::now()))?;
        Ok(self.drain()?.min(self.next_frame))
    }

    fn drain(&mut self) -> Result<Instant> {
        loop {
            match self.rtc.poll_output()? {
                Output::Timeout(deadline) => return Ok(deadline),
                Output::Transmit(out) => drop(self.socket.send_to(&out.contents, out.destination)?),
                Output::Event(event) => self.on_event(event)?,
            }
        }
    }

    fn speak(&mut self) -> Result<()> {
        let now = Instant::now();
        if now < self.next_frame {
            return Ok(());
        }
        self.next_frame = now + FRAME;
        let track = self.track.filter(|_| self.rtc.is_connected());
        if let Some(writer) = track.and_then(|mid| self.rtc.writer(mid)) {
            let opus = writer.payload_params().next().ok_or("no codec was agreed")?.pt();
            let samples = self.frames_sent * SAMPLES_PER_FRAME;
            writer.write(
                opus,
                now,
                MediaTime::new(samples, Frequency::FORTY_EIGHT_KHZ),
                OPUS_SILENCE,
            )?;
            self.frames_sent += 1;
        }
        Ok(())
    }

    fn on_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::MediaAdded(media) => self.track = Some(media.mid),
            Event::MediaData(_) => self.audio += 1,
            Event::ChannelOpen(id, _) => {
                self.channel = Some(id);
                self.send(&json!({"text": self.greeting}))?;
            }
            Event::ChannelData(message) if message.binary => {
                self.messages.push(json!({"binary": BASE64_STANDARD.encode(message.data)}));
            }
            Event::ChannelData(message) => {
                self.messages.push(json!({"text": String::from_utf8(message.data)?}));
            }
            Event::Closed => self.fail("the other side closed the call".into()),
            other => eprintln!("{other:?}"),
        }
        Ok(())
    }

    fn fail(&mut self, why: String) {
        eprintln!("failed: {why}");
        self.failure.get_or_insert(why);
        self.rtc.disconnect();
    }
}
