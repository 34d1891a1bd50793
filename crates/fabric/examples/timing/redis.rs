//! The key-value example's workload on Redis: one connection, and one request at a time.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::Result;
use crate::ycsb::Database;

pub struct Redis {
    stream: BufReader<TcpStream>,
    buffer: Vec<u8>,
}

impl Redis {
    pub fn connect(port: u16) -> Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        Ok(Self { stream: BufReader::new(stream), buffer: Vec::new() })
    }

    /// Returns the first line of the reply.
    fn call(&mut self, words: &[&[u8]]) -> Result<&str> {
        self.buffer.clear();
        write!(self.buffer, "*{}\r\n", words.len())?;
        for word in words {
            write!(self.buffer, "${}\r\n", word.len())?;
            self.buffer.extend_from_slice(word);
            self.buffer.extend_from_slice(b"\r\n");
        }
        self.stream.get_mut().write_all(&self.buffer)?;
        self.buffer.clear();
        self.stream.read_until(b'\n', &mut self.buffer)?;
        Ok(str::from_utf8(&self.buffer)?.trim_end())
    }
}

impl Database for Redis {
    fn read(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        let len = self.call(&[b"GET", key])?.strip_prefix('$').and_then(|len| len.parse().ok());
        let Some(len) = len else { return Ok(None) };
        self.buffer.resize(len + 2, 0);
        self.stream.read_exact(&mut self.buffer)?;
        Ok(Some(&self.buffer[..len]))
    }

    fn write(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        match self.call(&[b"SET", key, value])? {
            "+OK" => Ok(()),
            refusal => Err(refusal.into()),
        }
    }
}
