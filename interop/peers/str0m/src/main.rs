//! str0m as a peer of `warp interop`: the requests of docs/interop-contract.md, one a line.

mod call;

use std::net::SocketAddr;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;
use std::{io, thread};

use serde_json::{Value, json};

use call::Call;

/// As in Cargo.toml.
const VERSION: &str = "0.26.0";
const FEATURES: [&str; 7] =
    ["channels", "audio", "snap", "dtls-1.3", "dtls-1.2-only", "lite", "ice-restart"];

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What wakes the main thread, which alone touches the call.
enum Wake {
    Request(String),
    Datagram { source: SocketAddr, destination: SocketAddr, payload: Vec<u8> },
    End,
}

fn handle(current: &mut Option<Call>, line: &str, wakes: &Sender<Wake>) -> Result<Value> {
    let request: Value = serde_json::from_str(line)?;
    let op = request["op"].as_str().unwrap_or_default();
    let sdp = request["sdp"].as_str().unwrap_or_default();
    if op == "open" {
        *current = Some(Call::open(&request, wakes.clone())?);
        return Ok(json!({}));
    }
    let call = current.as_mut().ok_or("no call is open")?;
    match op {
        "offer" => return Ok(json!({"sdp": call.offer(request["restart"] == true)?})),
        "answer" => return Ok(json!({"sdp": call.answer(sdp)?})),
        "poll" => return Ok(call.poll()),
        "accept" => call.accept(sdp)?,
        "send" => call.send(&request["message"])?,
        "close" => *current = None,
        _ => return Ok(json!({"unsupported": format!("it does not know the request {op}")})),
    }
    Ok(json!({}))
}

fn main() {
    let (wakes, woken) = channel();
    let requests = wakes.clone();
    thread::spawn(move || {
        for line in io::stdin().lines().map_while(io::Result::ok) {
            let _ = requests.send(Wake::Request(line));
        }
        requests.send(Wake::End)
    });
    println!("{}", json!({"contract": 1, "version": VERSION, "features": FEATURES}));
    let mut current: Option<Call> = None;
    loop {
        match woken.recv_timeout(current.as_mut().map_or(Duration::MAX, Call::advance)) {
            Ok(Wake::Request(line)) => {
                let reply = handle(&mut current, &line, &wakes);
                println!("{}", reply.unwrap_or_else(|error| json!({"error": error.to_string()})));
            }
            Ok(Wake::Datagram { source, destination, payload }) => {
                if let Some(call) = &mut current {
                    call.receive(source, destination, &payload);
                }
            }
            Err(RecvTimeoutError::Timeout) => {}
            Ok(Wake::End) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
