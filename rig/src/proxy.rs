//! A TCP proxy whose connections can be cut or stalled.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use roost_client::{Address, Profile};

use crate::loopback;

type Judge = Box<dyn FnMut(bool, &[u8]) -> Option<(usize, bool)> + Send>;

#[derive(Default)]
struct State {
    judge: Option<Judge>,
    sockets: Vec<TcpStream>,
    closed: bool,
}

pub struct Proxy {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(server: SocketAddr) -> Self {
        assert!(server.ip().is_loopback());
        let listener = TcpListener::bind((loopback(), 0)).unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !state.lock().unwrap().closed) {
                let Ok(upstream) = TcpStream::connect(server) else { continue };
                let copy = |socket: &TcpStream| socket.try_clone().unwrap();
                let sockets = &mut state.lock().unwrap().sockets;
                sockets.retain(|socket| socket.peer_addr().is_ok());
                sockets.extend([copy(&client), copy(&upstream)]);
                for (from, to, to_server) in
                    [(copy(&client), copy(&upstream), true), (upstream, client, false)]
                {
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
            addresses: vec![Address { host: self.address.ip().to_string(), port: self.address.port() }],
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
                    direction == to_server && piece.windows(needle.len()).any(|window| window == needle)
                })
                .map(|_| (0, false))
        });
    }

    /// Cuts every open connection.
    pub fn cut(&self) {
        self.state.lock().unwrap().sockets.drain(..).for_each(|socket| _ = socket.shutdown(Shutdown::Both));
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, to_server: bool, state: &Mutex<State>) {
    _ = to.set_nodelay(true);
    let mut buffer = vec![0; 65_536];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let verdict =
            state.lock().unwrap().judge.as_mut().and_then(|judge| judge(to_server, &buffer[..length]));
        let passed = to.write_all(&buffer[..verdict.map_or(length, |(passed, _)| passed.min(length))]);
        if verdict.is_some_and(|(_, stall)| stall) {
            _ = std::io::copy(&mut from, &mut std::io::sink());
        }
        if verdict.is_some() || passed.is_err() {
            break;
        }
    }
    [from, to].iter().for_each(|socket| _ = socket.shutdown(Shutdown::Both));
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().closed = true;
        self.cut();
        _ = TcpStream::connect(self.address);
    }
}
