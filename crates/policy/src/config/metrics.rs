//! The `[metrics]` section.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use serde::Serialize;

use super::Principal;
use super::value::{Result, Value};

/// Where the daemon serves its figures to Prometheus, and to whom.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The address.
    pub listen: SocketAddr,
    /// The file with a token that every request must bear. Without one, the address is a loopback one.
    pub token_file: Option<PathBuf>,
    /// The users that see every tenant, beside the operators.
    pub readers: Vec<Principal>,
}

impl Metrics {
    /// Reads an address to listen on. A port alone is one of the loopback address.
    pub fn address(text: &str) -> std::result::Result<SocketAddr, &'static str> {
        let text = text.trim().to_ascii_lowercase();
        let port = text.strip_prefix("localhost:").unwrap_or(&text).parse();
        let address = port.map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
        address.or(text.parse()).map_err(|_| {
            "write a port, or an IP address and a port, as in 9464, 127.0.0.1:9464 or [::1]:9464"
        })
    }

    pub(super) fn parse<'a>(
        section: Value<'a>,
        user: impl FnMut(Value<'a>) -> Result<Principal>,
    ) -> Result<Self> {
        let [listen, token_file, readers] =
            section.fields("in [metrics]", ["listen", "token_file", "readers"])?;
        let listen = listen.ok_or_else(|| section.error("[metrics] needs listen, such as 9464"))?;
        let text = match listen.whole() {
            Some(port) => port.to_string(),
            None => listen.string("a port or an address")?.into(),
        };
        let address = Self::address(&text).map_err(|why| listen.error(why))?;
        if token_file.is_none() && !address.ip().is_loopback() {
            let why = "is not a loopback address, so [metrics] needs a token_file";
            return Err(listen.error(format!("{address} {why}")));
        }
        if let (Some(readers), Some(_)) = (readers, token_file) {
            return Err(readers.error("with a token_file, the token alone decides who may read"));
        }
        Ok(Self {
            listen: address,
            token_file: token_file.map(Value::path).transpose()?,
            readers: readers.into_iter().flat_map(Value::items).map(user).collect::<Result<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::Config;

    fn parse(section: &str) -> Result<String, String> {
        let config = Config::parse(&format!("[metrics]\r\n{section}"), |_| Some(7));
        config.map(|config| config.metrics.unwrap().listen.to_string()).map_err(|e| e.to_string())
    }

    #[test]
    fn an_outside_address_is_never_a_default_and_needs_a_token() {
        for listen in ["9464", "'9464'", "' LocalHost:9464'", "'127.0.0.1:9464'\nreaders = 'p'"] {
            assert_eq!(parse(&format!("listen = {listen}")).unwrap(), "127.0.0.1:9464");
        }
        assert_eq!(parse("listen = '[::]:1'\ntoken_file = '/t'").unwrap(), "[::]:1");
        for (section, complaint) in [
            ("", "needs listen"),
            ("listen = 70000", "write a port"),
            ("listen = ':9464'", "write a port"),
            ("listen = '0.0.0.0:9464'", "needs a token_file"),
            ("listen = 1\ntoken_file = '/t'\nreaders = 'p'", "the token alone"),
        ] {
            assert!(parse(section).unwrap_err().contains(complaint), "{:?}", parse(section));
        }
    }
}
