//! A TCP proxy whose connections can be cut, stalled or slowed down.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use roost_client::{Address, Profile};

use crate::loopback;

/// A slow link carries this much at a time.
const SEGMENT_BYTES: usize = 500;

type Judge = Box<dyn FnMut(bool, &[u8]) -> Option<(usize, bool)> + Send>;

#[derive(Default)]
struct State {
    judge: Option<Judge>,
    sockets: Vec<TcpStream>,
    closed: bool,
    bytes_per_second: Option<usize>,
    /// From and to the server: when the link is free again, and what it has carried.
    lanes: [(Option<Instant>, usize); 2],
}

impl State {
    /// When a piece that is put on the link now has crossed it.
    fn book(&mut self, to_server: bool, bytes: usize) -> Instant {
        let (free_at, carried) = &mut self.lanes[usize::from(to_server)];
        let seconds = self
            .bytes_per_second
            .map_or(0.0, |rate| bytes as f64 / rate as f64);
        let start = free_at.unwrap_or_else(Instant::now).max(Instant::now());
        *carried += bytes;
        *free_at.insert(start + Duration::from_secs_f64(seconds))
    }
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(server: SocketAddr) -> Self {
        assert!(server.ip().is_loopback());
        let listener = TcpListener::bind((loopback(), 0)).unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::default(),
        };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| !state.lock().unwrap().closed)
            {
                let Ok(upstream) = TcpStream::connect(server) else {
                    continue;
                };
                let copy = |socket: &TcpStream| socket.try_clone().unwrap();
                let sockets = &mut state.lock().unwrap().sockets;
                sockets.retain(|socket| socket.peer_addr().is_ok());
                sockets.extend([copy(&client), copy(&upstream)]);
                for (from, to, to_server) in [
                    (copy(&client), copy(&upstream), true),
                    (upstream, client, false),
                ] {
                    let state = state.clone();
                    thread::spawn(move || carry(from, to, to_server, &state));
                }
            }
        });
        proxy
    }

    /// The same login, through this proxy.
    pub fn reroute(&self, login: &Profile) -> Profile {
        Profile {
            addresses: vec![Address {
                host: self.address.ip().to_string(),
                port: self.address.port(),
            }],
            ..login.clone()
        }
    }

    /// The judge sees each piece of the stream, and whether it goes to the server. `None` passes it on. `Some((n, stall))`
    /// passes its first `n` bytes, and then cuts the connection or swallows all that follows in that direction.
    pub fn judge(&self, judge: impl FnMut(bool, &[u8]) -> Option<(usize, bool)> + Send + 'static) {
        self.state.lock().unwrap().judge = Some(Box::new(judge));
    }

    /// Cuts the connection once, in place of the next piece in that direction that has these bytes.
    pub fn cut_before(&self, to_server: bool, needle: &[u8]) {
        let mut needle = Some(needle.to_vec());
        self.judge(move |direction, piece| {
            needle
                .take_if(|needle| {
                    direction == to_server
                        && piece.windows(needle.len()).any(|window| window == needle)
                })
                .map(|_| (0, false))
        });
    }

    /// Limits all connections together, in each direction. The buffers before the link stay as large as loopback's.
    pub fn throttle(&self, kilobits_per_second: Option<usize>) {
        self.state.lock().unwrap().bytes_per_second = kilobits_per_second.map(|rate| rate * 125);
    }

    /// The bytes that have crossed in one direction.
    pub fn carried(&self, to_server: bool) -> usize {
        self.state.lock().unwrap().lanes[usize::from(to_server)].1
    }

    /// Cuts every open connection.
    pub fn cut(&self) {
        self.state
            .lock()
            .unwrap()
            .sockets
            .drain(..)
            .for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, to_server: bool, state: &Mutex<State>) {
    _ = to.set_nodelay(true);
    let mut buffer = vec![0; 65_536];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let verdict = state
            .lock()
            .unwrap()
            .judge
            .as_mut()
            .and_then(|judge| judge(to_server, &buffer[..length]));
        let passing = &buffer[..verdict.map_or(length, |(passed, _)| passed.min(length))];
        let segment_size = state
            .lock()
            .unwrap()
            .bytes_per_second
            .map_or(buffer.len(), |_| SEGMENT_BYTES);
        let passed = passing.chunks(segment_size).try_for_each(|segment| {
            let crossed = state.lock().unwrap().book(to_server, segment.len());
            thread::sleep(crossed.saturating_duration_since(Instant::now()));
            to.write_all(segment)
        });
        if verdict.is_some_and(|(_, stall)| stall) {
            _ = std::io::copy(&mut from, &mut std::io::sink());
        }
        if verdict.is_some() || passed.is_err() {
            break;
        }
    }
    [from, to]
        .iter()
        .for_each(|socket| _ = socket.shutdown(Shutdown::Both));
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().closed = true;
        self.cut();
        _ = TcpStream::connect(self.address);
    }
}
