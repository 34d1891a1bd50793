//! Calls of etcd's JSON gateway.
//!
//! HTTP/1.0 keeps the replies free of chunks: each is a line of JSON, and a watch is many.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cordage_policy::config::cluster::Etcd;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

use crate::certificates::Loaded;

/// How long a server may take to answer, and how often a watch returns without news.
pub(super) const PATIENCE: Duration = Duration::from_secs(3);
/// The longest reply, which is room for the most hosts.
const MAX_REPLY: usize = 16 << 20;

trait Duplex: Read + Write + Send {}
impl<T: Read + Write + Send> Duplex for T {}

#[derive(Clone)]
pub(super) struct Gateway {
    /// The first is the one in use.
    servers: Vec<String>,
    tls: Option<Arc<ClientConfig>>,
}

pub(super) struct Replies {
    stream: BufReader<Box<dyn Duplex>>,
    line: Vec<u8>,
}

pub(super) fn encode(text: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(text)
}

pub(super) fn decode(value: &Value) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok()
}

impl Gateway {
    pub(super) fn new(etcd: &Etcd) -> Result<Self> {
        let tls = etcd.tls.as_ref().map(|files| Loaded::read(files)?.client()).transpose()?;
        Ok(Self { servers: etcd.servers.clone(), tls })
    }

    pub(super) fn server(&self) -> &str {
        &self.servers[0]
    }

    pub(super) fn try_another(&mut self) {
        self.servers.rotate_left(1);
    }

    fn connect(&self) -> Result<Box<dyn Duplex>> {
        let mut socket = Err(io::Error::other("its name has no address"));
        for address in self.server().to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE));
        }
        let socket = socket?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let Some(tls) = &self.tls else { return Ok(Box::new(socket)) };
        let host =
            self.server().rsplit_once(':').map_or("", |(host, _)| host).trim_matches(['[', ']']);
        let client = ClientConnection::new(tls.clone(), host.to_owned().try_into()?)?;
        Ok(Box::new(StreamOwned::new(client, socket)))
    }

    /// Makes a request, and reads up to the first reply.
    pub(super) fn open(&self, path: &str, body: &Value) -> Result<Replies> {
        let (mut stream, body) = (self.connect()?, body.to_string());
        let (host, len) = (self.server(), body.len());
        let head =
            format!("POST /v3/{path} HTTP/1.0\r\nHost: {host}\r\nContent-Length: {len}\r\n\r\n");
        stream.write_all((head + &body).as_bytes())?;
        let mut replies = Replies { stream: BufReader::new(stream), line: Vec::new() };
        let mut next = || replies.next_line()?.context("it did not answer");
        let status = next()?;
        ensure!(status.starts_with(b"HTTP/1."), "it does not speak HTTP");
        while !next()?.trim_ascii().is_empty() {}
        Ok(replies)
    }

    pub(super) fn call(&self, path: &str, body: &Value) -> Result<Value> {
        self.open(path, body)?.next()?.context("it did not answer")
    }
}

impl Replies {
    fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        let room = (MAX_REPLY - self.line.len()) as u64;
        match (&mut self.stream).take(room).read_until(b'\n', &mut self.line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error.into()),
            _ => {}
        }
        ensure!(!self.line.is_empty(), "it closed the connection");
        ensure!(self.line.len() < MAX_REPLY, "its reply is longer than the limit of 16 MiB");
        Ok(Some(std::mem::take(&mut self.line)))
    }

    /// The next reply, or `None` if there was none for a while.
    pub(super) fn next(&mut self) -> Result<Option<Value>> {
        let Some(line) = self.next_line()? else { return Ok(None) };
        let mut reply: Value =
            serde_json::from_slice(&line).map_err(|_| anyhow!("it is not etcd's JSON gateway"))?;
        if let Some(error) = reply.get("error").or(reply.get("message")) {
            bail!("it said {}", error.get("message").unwrap_or(error));
        }
        // Streams wrap each of theirs.
        let reply = reply.get_mut("result").map(Value::take).unwrap_or(reply);
        ensure!(reply.is_object(), "it is not etcd's JSON gateway");
        Ok(Some(reply))
    }
}
