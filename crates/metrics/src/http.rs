//! Serving `GET /metrics`, with one short-lived thread for each connection.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cordage_link::status::Snapshot;

use crate::{peer, render};

const MAX_HEAD: usize = 8 << 10;
/// The connections that are open at once, and those of them from one user or one address.
const MAX_CONNECTIONS: usize = 256;
const MAX_PER_SOURCE: usize = 8;
/// How long a client may take to ask, and again to read the answer.
const PATIENCE: Duration = Duration::from_secs(10);
const TOKEN_LEN: std::ops::RangeInclusive<usize> = 16..=1024;
/// Gathering figures takes at most one part in this many of the time.
const TIME_SHARE: u32 = 4;

/// Who is asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reader {
    /// Somebody who has the token.
    Bearer,
    /// A user of this machine.
    User(u32),
}

/// Why there are no figures for a reader.
#[derive(Clone, Debug)]
pub enum Refused {
    /// That reader may see none.
    Forbidden,
    /// They cannot be gathered, for this reason.
    Unavailable(String),
}

/// What a limit on connections applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    User(u32),
    Address(IpAddr),
}

/// A status line's end, further headers, and a body.
type Response = (&'static str, &'static str, String);

/// A listening socket for scrapers.
#[derive(Debug)]
pub struct Exporter {
    listener: TcpListener,
    token: Option<String>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Exporter {
    /// Listens. With a token, every request must bear it. Without one the address must be a loopback
    /// one, where the kernel says who is asking.
    pub fn bind(address: SocketAddr, token_file: Option<&Path>) -> Result<Self> {
        ensure!(
            token_file.is_some() || address.ip().is_loopback(),
            "{address} is not a loopback address, so the metrics need a token file there"
        );
        let token = token_file.map(read_token).transpose()?;
        let listener = TcpListener::bind(address);
        Ok(Self {
            listener: listener.with_context(|| format!("cannot listen on {address}"))?,
            token,
        })
    }

    /// Where the metrics are.
    pub fn url(&self) -> io::Result<String> {
        Ok(format!("http://{}/metrics", self.listener.local_addr()?))
    }

    /// Serves for ever. `survey` gives what a reader may see, and runs once at a time.
    pub fn serve(&self, survey: impl Fn(Reader) -> Result<Snapshot, Refused> + Sync) -> ! {
        let (open, next_turn) = (&Mutex::new(Vec::new()), Mutex::new(Instant::now()));
        let survey = &|reader| {
            let mut turn = lock(&next_turn);
            std::thread::sleep(turn.saturating_duration_since(Instant::now()));
            let start = Instant::now();
            let snapshot = survey(reader);
            *turn = start + TIME_SHARE * start.elapsed();
            snapshot
        };
        std::thread::scope(|scope| {
            loop {
                let Ok((stream, from)) = self.listener.accept() else {
                    // Descriptors may have run out.
                    std::thread::sleep(Duration::from_millis(100));
                    continue;
                };
                let user = from.ip().to_canonical().is_loopback().then(|| peer::user(&stream));
                let source = user.flatten().map_or(Source::Address(from.ip()), Source::User);
                let Some(place) = Place::take(open, source) else { continue };
                // A connection for which there is no thread is closed.
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || {
                    let _ = self.converse(stream, source, survey);
                    drop(place);
                });
            }
        })
    }

    fn converse(
        &self,
        mut stream: TcpStream,
        source: Source,
        survey: impl Fn(Reader) -> Result<Snapshot, Refused>,
    ) -> io::Result<()> {
        let (mut head, mut len, deadline) = ([0; MAX_HEAD], 0, Instant::now() + PATIENCE);
        let verdict = loop {
            stream.set_read_timeout(Some(time_left(deadline)?))?;
            match stream.read(&mut head[len..])? {
                0 => return Ok(()),
                more => len += more,
            }
            if let Some(verdict) = admit(&head[..len], self.token.as_deref(), source) {
                break verdict;
            }
        };
        let (status, headers, body) = match verdict.map(survey) {
            Ok(Ok(snapshot)) => ("200 OK", "", render(&snapshot)),
            Ok(Err(Refused::Forbidden)) => refusal("403 Forbidden", "this user may see no figures"),
            Ok(Err(Refused::Unavailable(why))) => refusal("503 Service Unavailable", &why),
            Err(response) => response,
        };
        let response = format!(
            "HTTP/1.1 {status}\r\n{headers}Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n{}",
            body.len(),
            if head.starts_with(b"HEAD ") { "" } else { &body },
        );
        let (mut unsent, deadline) = (response.as_bytes(), Instant::now() + PATIENCE);
        while !unsent.is_empty() {
            stream.set_write_timeout(Some(time_left(deadline)?))?;
            unsent = &unsent[stream.write(unsent)?..];
        }
        // Closing on unread bytes would reset the connection, and might lose the response.
        stream.shutdown(Shutdown::Write)?;
        loop {
            stream.set_read_timeout(Some(time_left(deadline)?))?;
            if stream.read(&mut head)? == 0 {
                return Ok(());
            }
        }
    }
}

/// A connection's place among those that are open.
struct Place<'a>(&'a Mutex<Vec<Source>>, Source);

impl<'a> Place<'a> {
    fn take(open: &'a Mutex<Vec<Source>>, source: Source) -> Option<Self> {
        let mut sources = lock(open);
        let same = sources.iter().filter(|other| **other == source).count();
        (sources.len() < MAX_CONNECTIONS && same < MAX_PER_SOURCE).then(|| {
            sources.push(source);
            Self(open, source)
        })
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut sources = lock(self.0);
        if let Some(index) = sources.iter().position(|source| *source == self.1) {
            sources.swap_remove(index);
        }
    }
}

fn time_left(deadline: Instant) -> io::Result<Duration> {
    deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut.into())
}

fn read_token(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(4096).read_to_string(&mut text));
    read.with_context(|| format!("cannot read the token file {path:?}"))?;
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        TOKEN_LEN.contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the token in {path:?} must be one word of 16 to 1,024 ASCII characters"
    );
    Ok(token.into())
}

fn refusal(status: &'static str, why: &str) -> Response {
    (status, "", format!("{why}\n"))
}

/// Decides on a request, once enough of it has come.
fn admit(head: &[u8], token: Option<&str>, source: Source) -> Option<Result<Reader, Response>> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    Some(match request.parse(head) {
        Ok(httparse::Status::Complete(_)) => identify(&request, token, source),
        Ok(httparse::Status::Partial) if head.len() < MAX_HEAD => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Err(refusal(
            "431 Request Header Fields Too Large",
            "a request may have 64 headers, and 8 KiB in all",
        )),
        Err(error) => Err(refusal("400 Bad Request", &format!("this is not HTTP/1: {error}"))),
    })
}

fn identify(
    request: &httparse::Request<'_, '_>,
    token: Option<&str>,
    source: Source,
) -> Result<Reader, Response> {
    let header = |name: &str| {
        let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| String::from_utf8_lossy(header.value))
    };
    if !matches!(request.method, Some("GET" | "HEAD")) {
        return Err(("405 Method Not Allowed", "Allow: GET, HEAD\r\n", "use GET\n".into()));
    }
    if request.path.and_then(|path| path.split('?').next()) != Some("/metrics") {
        return Err(refusal("404 Not Found", "the figures are at /metrics"));
    }
    match (token, source) {
        (Some(token), _) if header("authorization").is_some_and(|given| bears(&given, token)) => {
            Ok(Reader::Bearer)
        }
        (Some(_), _) => {
            let why = "send the token in the header `Authorization: Bearer TOKEN`\n";
            Err(("401 Unauthorized", "WWW-Authenticate: Bearer\r\n", why.into()))
        }
        (None, Source::User(user)) => Ok(Reader::User(user)),
        (None, Source::Address(_)) => {
            Err(refusal("403 Forbidden", "the kernel does not say which user is asking"))
        }
    }
}

/// The comparison takes no longer for a better guess.
fn bears(authorization: &str, token: &str) -> bool {
    let Some((scheme, given)) = authorization.trim().split_once(' ') else { return false };
    let pairs = given.trim_start().bytes().zip(token.bytes());
    let difference = pairs.fold(0, |sum, (one, other)| std::hint::black_box(sum | one ^ other));
    scheme.eq_ignore_ascii_case("bearer")
        && given.trim_start().len() == token.len()
        && difference == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "0123456789abcdef";
    const USER: Source = Source::User(7);

    fn verdict(head: &str, token: Option<&str>, source: Source) -> Result<Reader, u16> {
        let verdict = admit(head.as_bytes(), token, source).expect("a whole request");
        verdict.map_err(|(status, ..)| status[..3].parse().unwrap())
    }

    #[test]
    fn a_request_is_judged_by_its_token_or_else_its_user() {
        let bearing = |given: &str| {
            let head = format!("GET /metrics HTTP/1.1\r\nauthorization: {given}\r\n\r\n");
            verdict(&head, Some(TOKEN), USER)
        };
        assert_eq!(bearing("BEARER  0123456789abcdef"), Ok(Reader::Bearer));
        for wrong in
            ["", "Bearer", "Bearer 0123", "Bearer 0123456789abcdeF", "Basic 0123456789abcdef"]
        {
            assert_eq!(bearing(wrong), Err(401), "{wrong}");
        }
        let plain = "GET /metrics?x=1 HTTP/1.0\n\n";
        assert_eq!(verdict(plain, None, USER), Ok(Reader::User(7)));
        assert_eq!(verdict(plain, Some(TOKEN), Source::User(0)), Err(401));
        assert_eq!(verdict(plain, None, Source::Address([127, 0, 0, 1].into())), Err(403));
    }

    #[test]
    fn a_bad_request_is_told_what_is_wrong() {
        assert_eq!(verdict("GET / HTTP/1.1\r\n\r\n", None, USER), Err(404));
        assert_eq!(verdict("PUT /metrics HTTP/1.1\r\n\r\n", None, USER), Err(405));
        assert_eq!(verdict("\x16\x03\x01", None, USER), Err(400));
        assert_eq!(verdict(&format!("GET /{}", "a".repeat(MAX_HEAD)), None, USER), Err(431));
    }

    #[test]
    fn no_change_of_one_byte_in_the_token_is_let_in() {
        let head = format!("GET /metrics HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\r\n\r\n");
        let secret = head.find(TOKEN).unwrap()..head.len() - 4;
        for (index, byte) in (0..head.len()).flat_map(|index| (0..=255).map(move |b| (index, b))) {
            let mut changed = head.clone().into_bytes();
            let differs = std::mem::replace(&mut changed[index], byte) != byte;
            let let_in = matches!(admit(&changed, Some(TOKEN), USER), Some(Ok(_)));
            assert!(!(let_in && differs && secret.contains(&index)), "{changed:?}");
        }
    }

    #[test]
    fn one_source_cannot_take_every_place() {
        let open = Mutex::default();
        let mut held: Vec<_> = std::iter::from_fn(|| Place::take(&open, USER)).collect();
        assert_eq!(held.len(), MAX_PER_SOURCE);
        assert!(Place::take(&open, Source::User(8)).is_some());
        held.pop();
        assert!(Place::take(&open, USER).is_some());
    }

    #[test]
    fn fuzz_no_request_without_the_token_is_let_in() {
        let sound = format!(
            "GET /metrics?a=1 HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
        );
        cordage_fuzz::fuzz(5000, |mutator| {
            let head = mutator.mutated(sound.as_bytes());
            let is_let_in = matches!(admit(&head, Some(TOKEN), USER), Some(Ok(_)));
            assert!(!is_let_in || String::from_utf8_lossy(&head).contains(TOKEN));
            is_let_in
        });
    }
}
