//! From `ACTION:KEY=VALUE,KEY=VALUE+VALUE` to a rule.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use cordage_transport::Status;
use cordage_transport::frame::MASK_24;

use crate::rule::{Action, Device, Direction, Rule};
use crate::words::{CALLS, CAPTURE, DIRECTIONS, ERRNOS, FORMS, Form, STATUSES, fold, offer};

/// The most bytes in a rule.
pub const MAX_RULE_LEN: usize = 256;
/// The reason that an application's own rejection carries.
const CONSUMER_REJECT: u16 = 28;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DEVICE: u64 = 7;
/// The index of `cordage_roce0`.
const ROCE: u8 = 8;

/// What is wrong with a rule, and what could stand there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake(String);

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Mistake {}

/// An error is the end of a sentence about the value.
type Parsed<T> = Result<T, String>;

/// Reads one rule a line. Blank lines are skipped, and `#` starts a comment.
pub fn parse_file(text: &str) -> Result<Vec<Rule>, Mistake> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let lines = lines.map(|line| line.split('#').next().unwrap_or_default().trim());
    (lines.zip(1..).filter(|(line, _)| !line.is_empty()))
        .map(|(line, at)| line.parse().map_err(|why| Mistake(format!("line {at}: {why}"))))
        .collect()
}

impl FromStr for Rule {
    type Err = Mistake;

    fn from_str(text: &str) -> Result<Self, Mistake> {
        Self::read(text, FORMS)
    }
}

impl Rule {
    /// Reads `capture:KEY=VALUE,...`, which says what frames are to be recorded.
    pub fn capture(text: &str) -> Result<Self, Mistake> {
        Self::read(text, CAPTURE)
    }

    fn read(text: &str, forms: &[Form]) -> Result<Self, Mistake> {
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        if text.len() > MAX_RULE_LEN {
            let why = format!("a rule has at most {MAX_RULE_LEN} bytes, not {}", text.len());
            return Err(Mistake(why));
        }
        parse(&text, forms).map_err(|why| Mistake(format!("in the rule {text:?}, {why}")))
    }
}

fn parse(text: &str, forms: &[Form]) -> Parsed<Rule> {
    if text.contains(char::is_control) {
        return Err("there is a control character".into());
    }
    let (name, rest) = text.split_once(':').unwrap_or((text, ""));
    if name.contains(['=', ',']) {
        return Err("the action and its colon must come first, as in drop:rate=1%".into());
    }
    let form = forms.iter().find(|form| form.name == fold(name)).ok_or_else(|| {
        format!("{:?} is no action{}", name.trim(), offer(name, forms.iter().map(|it| it.name)))
    })?;
    let fields = Fields::split(form, rest)?;
    let action = fields.action()?;
    let both = matches!(action, Action::Reject(_) | Action::TimeOut(_));
    let direction = fields.one("dir", |word| choose(word, "direction", DIRECTIONS))?;
    let rule = Rule {
        text: text.into(),
        action,
        processes: fields.list("process", |name| Ok(name.into()))?,
        pids: fields.list("pid", |pid| Ok(number(pid, 1, i32::MAX as u64)? as u32))?,
        hosts: fields.list("host", host)?,
        devices: fields.list("device", |name| device(name, action))?,
        peers: fields.list("peer", host)?,
        qps: fields.list("qp", |qp| Ok(number(qp, 2, MASK_24.into())? as u32))?,
        ops: fields
            .list("op", |op| choose(op, &format!("operation for {}", form.name), form.ops))?,
        calls: fields.list("call", call)?,
        direction: direction.unwrap_or(if both { Direction::Both } else { Direction::Out }),
        nth: fields.one("nth", range)?,
        every: fields.one("every", |every| number(every, 1, u64::MAX))?,
        rate: fields.one("rate", share)?,
        seed: fields.one("seed", |seed| number(seed, 0, u64::MAX))?.unwrap_or_default(),
        count: fields.one("count", |count| number(count, 1, u64::MAX))?,
        after: fields.one("after", cordage_units::duration)?.unwrap_or_default(),
        lasts: fields.one("for", cordage_units::duration)?,
    };
    match action {
        Action::Fail(_) if rule.calls.is_empty() => {
            Err(format!("fail needs a call{}", offer("", CALLS.iter().copied())))
        }
        Action::Fail(_) if !rule.ops.is_empty() && rule.calls != ["ibv_post_send"] => {
            Err("op goes only with call=ibv_post_send".into())
        }
        Action::Partition if rule.hosts().next().is_none() => {
            Err("partition needs a host or a peer, as in partition:host=a,peer=b".into())
        }
        Action::PortDown | Action::PortUp
            if !(rule.has_trigger() || rule.qps.is_empty() && rule.peers.is_empty()) =>
        {
            Err("qp and peer only say which operations count, so add nth, every, rate or op".into())
        }
        _ => Ok(rule),
    }
}

struct Fields<'a> {
    form: &'a Form,
    values: Vec<(&'static str, &'a str)>,
}

impl<'a> Fields<'a> {
    fn split(form: &'a Form, text: &'a str) -> Parsed<Self> {
        let mut values = Vec::new();
        for field in text.split(',').map(str::trim).filter(|field| !field.is_empty()) {
            let (key, value) = field.split_once('=').ok_or_else(|| {
                format!(
                    "{field:?} is not KEY=VALUE; join several values with +, as in op=send+write"
                )
            })?;
            let key = form.keys().find(|known| *known == fold(key)).ok_or_else(|| {
                format!("{} has no key {:?}{}", form.name, key.trim(), offer(key, form.keys()))
            })?;
            if values.iter().any(|(earlier, _)| *earlier == key) {
                return Err(format!("{key} is given twice"));
            }
            values.push((key, value.trim()));
        }
        Ok(Self { form, values })
    }

    fn value(&self, key: &str) -> Option<&'a str> {
        self.values.iter().find(|(name, _)| *name == key).map(|(_, value)| *value)
    }

    fn one<T>(&self, key: &str, read: impl Fn(&str) -> Parsed<T>) -> Parsed<Option<T>> {
        self.value(key).map(|value| item(key, value, &read)).transpose()
    }

    fn list<T>(&self, key: &str, read: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
        let values = self.value(key).into_iter().flat_map(|value| value.split('+'));
        values.map(|value| item(key, value.trim(), &read)).collect()
    }

    fn needed<T>(&self, key: &str, hint: &str, read: impl Fn(&str) -> Parsed<T>) -> Parsed<T> {
        self.one(key, read)?.ok_or_else(|| format!("{} needs a {key}{hint}", self.form.name))
    }

    fn action(&self) -> Parsed<Action> {
        use cordage_units::{duration, rate};
        Ok(match self.form.name {
            "fail" => Action::Fail(self.one("errno", errno)?.unwrap_or(libc::ENOMEM)),
            "complete" => Action::Complete(self.needed("status", &statuses(""), status)?),
            "drop" => Action::Drop,
            "delay" => Action::Delay {
                time: self.needed("time", ", as in time=5ms", duration)?,
                jitter: self.one("jitter", duration)?.unwrap_or_default(),
            },
            "cap" => Action::Cap(self.needed("bandwidth", ", as in bandwidth=100Mbit/s", rate)?),
            "rnr" => Action::NotReady,
            "port-down" => Action::PortDown,
            "port-up" => Action::PortUp,
            "kill-qp" => Action::KillQueuePair,
            "kill-device" => Action::KillDevice,
            "reject" => {
                let reason = self.one("reason", |reason| number(reason, 1, u16::MAX.into()))?;
                Action::Reject(reason.map_or(CONSUMER_REJECT, |reason| reason as u16))
            }
            "timeout" => Action::TimeOut(self.one("time", duration)?.unwrap_or(DEFAULT_TIMEOUT)),
            "partition" => Action::Partition,
            _ => Action::Capture,
        })
    }
}

fn item<T>(key: &str, value: &str, read: impl Fn(&str) -> Parsed<T>) -> Parsed<T> {
    if value.is_empty() {
        return Err(format!("{key} lacks a value"));
    }
    read(value).map_err(|why| format!("the {key} {value:?} {why}"))
}

fn choose<T: Copy>(word: &str, what: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|(name, _)| fold(name) == fold(word));
    let names = choices.iter().map(|(name, _)| *name);
    found.map(|(_, value)| *value).ok_or_else(|| format!("is no {what}{}", offer(word, names)))
}

fn number(text: &str, least: u64, most: u64) -> Parsed<u64> {
    let digits = text.trim().to_ascii_lowercase().replace('_', "");
    let parsed = match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse(),
    };
    parsed.ok().filter(|number| (least..=most).contains(number)).ok_or_else(|| match most {
        u64::MAX => format!("must be a whole number from {least} on"),
        _ => format!("must be a whole number from {least} to {most}"),
    })
}

fn range(text: &str) -> Parsed<RangeInclusive<u64>> {
    let (first, last) = text.split_once("..").or(text.split_once('-')).unwrap_or((text, text));
    let read = || {
        let first = number(first, 1, u64::MAX)?;
        Ok(first..=if last.trim().is_empty() { u64::MAX } else { number(last, first, u64::MAX)? })
    };
    read().map_err(|_: String| "must count from 1, as in 5, 5..9, or 5.. for all from there".into())
}

fn share(text: &str) -> Parsed<u64> {
    let (digits, whole) = text.strip_suffix('%').map_or((text, 1.0), |digits| (digits, 100.0));
    match digits.trim().parse::<f64>() {
        Ok(1.0) if whole == 1.0 => Err("is ambiguous; write 1% or 100%".into()),
        Ok(share) if (0.0..=whole).contains(&share) => {
            Ok((share / whole * (1u64 << 32) as f64).ceil() as u64)
        }
        _ => Err("must be a share from 0% to 100%, as in 1% or 0.01".into()),
    }
}

/// A name, an IP address, or a LID in decimal.
fn host(text: &str) -> Parsed<String> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if let Ok(address) = text.parse::<std::net::IpAddr>() {
        return Ok(address.to_canonical().to_string());
    }
    let name = text.to_ascii_lowercase();
    match number(text, 1, u16::MAX.into()) {
        Ok(lid) if name.starts_with("0x") => Ok(lid.to_string()),
        _ if text.bytes().all(plain) => Ok(name),
        _ => Err("must be a host's name, a LID or an IP address; join several with +".into()),
    }
}

fn device(text: &str, action: Action) -> Parsed<Device> {
    let name = fold(text);
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
    let is_real = name.starts_with(char::is_alphabetic) && !name.starts_with("cordage");
    match is_real && name.bytes().all(plain) {
        true if action.reaches_cards() => Ok(Device::Card(name)),
        true => Err(format!(
            "would be a real device, which only fail, complete and kill-qp reach; the choices are \
             cordage0 to cordage{MAX_DEVICE}, and cordage_roce0"
        )),
        false => own_device(text).map(Device::Own),
    }
}

fn own_device(text: &str) -> Parsed<u8> {
    if fold(text) == "cordage-roce0" {
        return Ok(ROCE);
    }
    let index = number(fold(text).trim_start_matches("cordage"), 0, MAX_DEVICE);
    let why = |_| {
        format!("is no device; the choices are cordage0 to cordage{MAX_DEVICE}, and cordage_roce0")
    };
    index.map(|index| index as u8).map_err(why)
}

fn call(text: &str) -> Parsed<&'static str> {
    let word = fold(text);
    let is_meant = |name: &&str| {
        let name = fold(name);
        name == word || name.split_once('-').is_some_and(|(_, bare)| bare == word)
    };
    let found = CALLS.iter().copied().find(is_meant);
    found.ok_or_else(|| format!("cannot be made to fail{}", offer(text, CALLS.iter().copied())))
}

fn errno(text: &str) -> Parsed<i32> {
    let named = |_| choose(text, "error's name or number", ERRNOS);
    number(text, 1, 4095).map(|errno| errno as i32).or_else(named)
}

fn statuses(word: &str) -> String {
    offer(word, STATUSES.iter().map(|(name, ..)| *name))
}

fn status(text: &str) -> Parsed<Status> {
    let word = fold(text);
    let bare = word.trim_start_matches("ibv-wc-").trim_end_matches("-err");
    let found = STATUSES.iter().find(|(name, short, status)| {
        [*name, *short].contains(&bare) || bare.parse() == Ok(*status as u8)
    });
    found.map(|(.., status)| *status).ok_or_else(|| format!("is no failure{}", statuses(text)))
}
