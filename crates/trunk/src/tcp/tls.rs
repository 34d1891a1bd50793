//! TLS 1.3 in which both ends show a certificate for their host's name.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use cordage_policy::config::cluster::{Credentials, Host};
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, ClientConnection, Connection, Error, ServerConfig, ServerConnection};

use super::Plain;
use crate::Stream;
use crate::certificates::Loaded;

/// What is read from the socket at once. rustls by itself would take 4 KiB a call.
const READ: usize = 64 << 10;

pub(super) struct Tls {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

fn is_for(certificate: &CertificateDer<'_>, name: &str) -> bool {
    let (parsed, name) = (ParsedCertificate::try_from(certificate), ServerName::try_from(name));
    (parsed.ok().zip(name.ok()))
        .is_some_and(|(it, name)| rustls::client::verify_server_name(&it, &name).is_ok())
}

impl Tls {
    pub(super) fn load(files: &Credentials, name: &str) -> Result<Self> {
        let loaded = Loaded::read(files)?;
        if !is_for(&loaded.chain[0], name) {
            return Err(anyhow!(
                "the certificate {:?} is not for the host {name}",
                files.certificate
            ));
        }
        let client = loaded.client()?;
        let Loaded { roots, chain, key, provider } = loaded;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .context("the key does not go with the certificate")?;
        server.send_tls13_tickets = 0;
        Ok(Self { client, server: Arc::new(server) })
    }

    pub(super) fn accept(&self, socket: Plain) -> io::Result<Box<dyn Stream>> {
        Ok(Secure::boxed(
            socket,
            ServerConnection::new(self.server.clone()).map_err(explain)?.into(),
        ))
    }

    pub(super) fn dial(&self, socket: Plain, name: &str) -> io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        Ok(Secure::boxed(
            socket,
            ClientConnection::new(self.client.clone(), name).map_err(explain)?.into(),
        ))
    }
}

fn explain(error: Error) -> io::Error {
    use rustls::CertificateError::{BadSignature, UnknownIssuer};
    let why = match error {
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "its certificate is not signed by this cluster's authority".into()
        }
        Error::InvalidCertificate(why) => format!("its certificate is not acceptable: {why}"),
        Error::NoCertificatesPresented => "it showed no certificate".into(),
        Error::InvalidMessage(_) => "it does not speak TLS, as this host's trunks do".into(),
        Error::AlertReceived(alert) => {
            format!("it refused this host's certificate or TLS ({alert:?})")
        }
        error => format!("TLS failed: {error}"),
    };
    io::Error::new(ErrorKind::InvalidData, why)
}

struct Secure {
    socket: Plain,
    tls: Connection,
    /// What has been read from the socket, and the part of it that rustls has yet to take.
    sealed: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl Secure {
    fn boxed(socket: Plain, mut tls: Connection) -> Box<dyn Stream> {
        tls.set_buffer_limit(Some(2 * READ));
        Box::new(Self { socket, tls, sealed: vec![0; READ], unread: 0..0 })
    }

    /// Gives rustls more to work on. False at the stream's end.
    fn feed(&mut self) -> io::Result<bool> {
        if self.unread.is_empty() {
            self.unread = 0..self.socket.read(&mut self.sealed)?;
        }
        let taken = self.tls.read_tls(&mut &self.sealed[self.unread.clone()])?;
        self.unread.start += taken;
        let processed = self.tls.process_new_packets().map(drop);
        // The next step of the handshake, or the alert that ends it. What does not fit goes at the next edge.
        let _ = self.flush();
        processed.map_err(explain).map(|()| taken > 0)
    }
}

impl AsFd for Secure {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Stream for Secure {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut len = 0;
        while len < into.len() {
            let step = match self.tls.reader().read(&mut into[len..]) {
                Ok(more) => {
                    len += more;
                    Ok(more > 0)
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.feed(),
                // An end without notice cuts a record short at worst, and such a record is never used.
                Err(_) => Ok(false),
            };
            match step {
                Ok(true) => {}
                Err(error) if len == 0 => return Err(error),
                Ok(false) | Err(_) => break,
            }
        }
        Ok(len)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match self.tls.writer().write(bytes)? {
            0 => Err(ErrorKind::WouldBlock.into()),
            taken => Ok(taken),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.socket.socket)?;
        }
        Ok(())
    }

    fn source(&self) -> Option<SocketAddr> {
        self.socket.source()
    }

    fn check_identity(&self, host: &Host) -> Result<(), String> {
        match self
            .tls
            .peer_certificates()
            .and_then(<[_]>::first)
            .is_some_and(|it| is_for(it, &host.name))
        {
            true => Ok(()),
            false => {
                Err(format!("it claims to be host {}, and its certificate is another's", host.name))
            }
        }
    }
}
