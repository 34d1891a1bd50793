//! From text to a checked [`Config`].

use std::collections::HashMap;
use std::path::PathBuf;

use cordage_link::calls::SOCKET;
use toml::de::DeValue;

use super::cluster::{self, Cluster};
use super::value::{Result, Value, document, quote};
use super::{
    BURST_NS, Config, ConfigError, Daemon, MAX_LEN, Metrics, Mode, Name, Operations, OtherUsers,
    Principal, Priority, Rate, Reach, Tenant, units,
};
use crate::tables::{SLOTS, TENANTS};

const MAX_NAME: usize = 64;
const MAX_WEIGHT: u64 = 10_000;
/// What `sun_path` holds.
const MAX_SOCKET_PATH: usize = 107;
/// The longest that a burst may take to earn.
const MAX_BURST_SECONDS: u64 = 3600;

impl Config {
    /// Reads a config. `resolve` gives the number of a user's or a group's name.
    pub fn parse(text: &str, mut resolve: impl FnMut(Name<'_>) -> Option<u32>) -> Result<Self> {
        if text.len() > MAX_LEN {
            return Err(ConfigError::at(
                text,
                MAX_LEN,
                "the file is longer than the limit of 1 MiB",
            ));
        }
        let text = text.trim_start_matches('\u{feff}');
        let document = document(text)?;
        let [daemon, device, roce, metrics, tenants, cluster, hosts] =
            Value::new(text, "", &document).fields(
                "at the top level",
                ["daemon", "device", "roce", "metrics", "tenant", "cluster", "host"],
            )?;
        let tenants = tenants.map_or(Ok(Vec::new()), |tenants| match tenants.inner {
            DeValue::Table(_) => tenants.entries(),
            _ => Err(tenants.error("write each tenant as a section [tenant.NAME]")),
        })?;
        check_names(&tenants)?;

        let mut parser = Parser {
            resolve: &mut resolve,
            names: tenants.iter().map(|tenant| tenant.key).collect(),
            claims: HashMap::new(),
        };
        let mut config = Self { cluster: cluster::parse(cluster, hosts)?, ..Self::default() };
        if let Some(daemon) = daemon {
            config.daemon = parser.daemon(daemon)?;
        }
        if let Some(device) = device {
            let [rate] = device.fields("in [device]", ["rate"])?;
            config.device.rate = optional(rate, |rate| rate.quantity(units::rate))?;
        }
        config.metrics =
            optional(metrics, |it| Metrics::parse(it, |user| parser.principal(user, false)))?;
        config.roce = optional(roce, |section| super::Roce::parse(section, &parser.names))?;
        for section in tenants {
            let tenant = parser.tenant(section, &config)?;
            config.tenants.push(tenant);
        }
        Ok(config)
    }
}

fn optional<'a, T>(
    value: Option<Value<'a>>,
    read: impl FnOnce(Value<'a>) -> Result<T>,
) -> Result<Option<T>> {
    value.map(read).transpose()
}

fn check_names(tenants: &[Value<'_>]) -> Result<()> {
    if let Some(extra) = tenants.get(TENANTS) {
        return Err(extra.error(format!("there are more than the limit of {TENANTS} tenants")));
    }
    for (index, tenant) in tenants.iter().enumerate() {
        let (name, shown) = (tenant.key, quote(tenant.key));
        if !matches!(tenant.inner, DeValue::Table(_)) {
            return Err(tenant.error(format!("{shown} must be in a section [tenant.NAME]")));
        }
        if name.len() > MAX_NAME
            || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
            || name.eq_ignore_ascii_case("self")
        {
            return Err(tenant.error(format!(
                "{shown} cannot name a tenant; use up to {MAX_NAME} ASCII letters, digits, - and _, \
                 starting with a letter or a digit, other than \"self\""
            )));
        }
        if let Some(first) = tenants[..index].iter().find(|t| t.key.eq_ignore_ascii_case(name)) {
            let line = first.line();
            return Err(tenant.error(format!(
                "tenant {shown} differs only in letter case from the one on line {line}"
            )));
        }
    }
    Ok(())
}

/// What only one tenant can have.
#[derive(PartialEq, Eq, Hash)]
enum Claim {
    User(u32),
    Group(u32),
    Socket(PathBuf),
}

struct Parser<'a> {
    resolve: &'a mut dyn FnMut(Name<'_>) -> Option<u32>,
    names: Vec<&'a str>,
    /// Which tenant made each claim, and where.
    claims: HashMap<Claim, (&'a str, Value<'a>)>,
}

impl<'a> Parser<'a> {
    fn daemon(&mut self, section: Value<'a>) -> Result<Daemon> {
        let [user, bpf_policy, other_users] =
            section.fields("in [daemon]", ["user", "bpf_policy", "other_users"])?;
        let choices = [("isolate", OtherUsers::Isolate), ("refuse", OtherUsers::Refuse)];
        Ok(Daemon {
            user: optional(user, |user| self.principal(user, false))?,
            bpf_policy: optional(bpf_policy, Value::path)?,
            other_users: optional(other_users, |word| word.word(&choices))?.unwrap_or_default(),
        })
    }

    fn tenant(&mut self, section: Value<'a>, config: &Config) -> Result<Tenant> {
        let name = section.key;
        #[rustfmt::skip]
        let [
            users, groups, socket, rate, burst, message_rate, message_burst, weight, priority, reach,
            max_endpoints, max_queue_pairs, max_memory, modes,
        ] = section.fields(&format!("in [tenant.{name}]"), [
            "users", "groups", "socket", "rate", "burst", "message_rate", "message_burst", "weight",
            "priority", "reach", "max_endpoints", "max_queue_pairs", "max_memory", "modes",
        ])?;
        let mut tenant = Tenant {
            users: self.members(name, users, false)?,
            groups: self.members(name, groups, true)?,
            socket: optional(socket, |socket| self.socket(name, socket))?,
            rate: limit(rate, burst, 8, units::rate, units::size)?,
            message_rate: limit(
                message_rate,
                message_burst,
                1,
                units::message_rate,
                units::message_count,
            )?,
            reach: self.reach(name, reach, config.cluster.as_ref())?,
            max_endpoints: optional(max_endpoints, |most| most.between(0, SLOTS as u64))?,
            max_queue_pairs: optional(max_queue_pairs, |most| most.between(0, 1 << 24))?,
            max_memory: optional(max_memory, |most| most.quantity(units::size))?,
            ..Tenant::unlimited(name.to_owned())
        };
        if let Some(weight) = weight {
            tenant.weight = weight.between(1, MAX_WEIGHT)? as u32;
        }
        if let Some(priority) = priority {
            tenant.priority =
                priority.word(&[("normal", Priority::Normal), ("latency", Priority::Latency)])?;
        }
        if let Some(modes) = modes {
            let choices = [Mode::Direct, Mode::Gate, Mode::Relay].map(|mode| (mode.name(), mode));
            tenant.modes = words(modes, &choices)?;
            tenant.modes.sort();
            if tenant.modes.is_empty() {
                return Err(modes.error("modes is empty; list some of direct, gate, relay"));
            }
            let mut others =
                tenant.reach.iter().filter(|entry| entry.tenant.as_deref() != Some(name));
            let leaves = others.any(|entry| entry.operations.0 != 0);
            let objection = config.objection(&tenant, Mode::Direct);
            if tenant.modes == [Mode::Direct]
                && let Some(why) = objection.or(leaves.then_some("it reaches other tenants"))
            {
                return Err(modes.error(format!(
                    "tenant {name} cannot do with direct alone, since {why}; add gate or relay"
                )));
            }
        }
        Ok(tenant)
    }

    fn principal(&mut self, value: Value<'a>, is_group: bool) -> Result<Principal> {
        let kind = if is_group { "group" } else { "user" };
        if value.whole().is_some() {
            // The highest number means "nobody in particular" to the kernel.
            let id = value.between(0, (u32::MAX - 1).into())? as u32;
            return Ok(Principal { id, name: None });
        }
        let name = value.string(&format!("a {kind}'s name or number"))?;
        match (self.resolve)(if is_group { Name::Group(name) } else { Name::User(name) }) {
            Some(id) => Ok(Principal { id, name: Some(name.to_owned()) }),
            None => Err(value.error(format!(
                "there is no {kind} {} on this host; give an existing name, or a number",
                quote(name)
            ))),
        }
    }

    fn members(
        &mut self,
        tenant: &'a str,
        list: Option<Value<'a>>,
        is_group: bool,
    ) -> Result<Vec<Principal>> {
        let member = |item| {
            let member = self.principal(item, is_group)?;
            let (kind, claim) = match is_group {
                true => ("group", Claim::Group(member.id)),
                false => ("user", Claim::User(member.id)),
            };
            self.claim(claim, &format!("{kind} {member}"), tenant, item)?;
            Ok(member)
        };
        list.into_iter().flat_map(Value::items).map(member).collect()
    }

    fn socket(&mut self, tenant: &'a str, value: Value<'a>) -> Result<PathBuf> {
        let path = value.path()?;
        if path.as_os_str().len() > MAX_SOCKET_PATH {
            return Err(value.expected(&format!("a path of at most {MAX_SOCKET_PATH} bytes")));
        }
        if !path.ends_with(SOCKET) {
            return Err(value.expected(&format!("a path that ends in /{SOCKET}")));
        }
        self.claim(Claim::Socket(path.clone()), "this socket", tenant, value)?;
        Ok(path)
    }

    fn claim(&mut self, claim: Claim, what: &str, tenant: &'a str, at: Value<'a>) -> Result<()> {
        match self.claims.insert(claim, (tenant, at)) {
            None => Ok(()),
            Some((owner, first)) => Err(at.error(format!(
                "{what} already belongs to tenant {owner}, on line {}; list it once",
                first.line()
            ))),
        }
    }

    fn reach(
        &self,
        own: &str,
        list: Option<Value<'a>>,
        cluster: Option<&Cluster>,
    ) -> Result<Vec<Reach>> {
        let mut reach = Vec::<Reach>::new();
        for item in list.into_iter().flat_map(Value::items) {
            let entry = self.reach_entry(own, item, cluster)?;
            if reach.iter().any(|other| other.tenant == entry.tenant && other.host == entry.host) {
                let name = entry.tenant.as_deref().unwrap_or("*");
                return Err(item.error(format!("reach lists {name} twice; merge the entries")));
            }
            reach.push(entry);
        }
        let is_own = |entry: &Reach| {
            entry.tenant.as_deref() == Some(own)
                && entry.host.as_deref().is_none_or(|it| it == "local")
        };
        let itself = match reach.iter().position(is_own) {
            Some(index) => reach.remove(index),
            None => Reach::everywhere(own),
        };
        reach.insert(0, itself);
        Ok(reach)
    }

    fn reach_entry(&self, own: &str, item: Value<'a>, cluster: Option<&Cluster>) -> Result<Reach> {
        let [tenant, host, operations] = match item.inner {
            DeValue::Table(_) => item.fields("in reach", ["tenant", "host", "operations"])?,
            _ => [Some(item), None, None],
        };
        if tenant.is_none() && host.is_none() {
            return Err(item.error("an entry of reach needs a tenant, a host or both"));
        }
        let host = optional(host, |host| cluster::reached_host(host, cluster))?;
        let is_own = |host: &String| cluster.is_some_and(|cluster| cluster.name == *host);
        let bits = optional(operations, |list| words(list, &Operations::WORDS))?;
        Ok(Reach {
            tenant: optional(tenant, |tenant| self.target(own, tenant))?.flatten(),
            is_here: host.as_ref().is_some_and(|host| host == "local" || is_own(host)),
            host,
            operations: bits.map_or(Operations::ALL, |bits| Operations(bits.iter().sum())),
        })
    }

    fn target(&self, own: &str, value: Value<'a>) -> Result<Option<String>> {
        let name = value.string("a tenant's name")?;
        match self.names.iter().find(|known| known.eq_ignore_ascii_case(name)) {
            Some(known) => Ok(Some((*known).to_owned())),
            None if name.eq_ignore_ascii_case("self") => Ok(Some(own.to_owned())),
            None if name == "*" => Ok(None),
            None => Err(value.error(format!(
                "unknown tenant {} in reach; the choices are self, *, {}",
                quote(name),
                self.names.join(", ")
            ))),
        }
    }
}

/// A list of different words.
fn words<T: Copy + PartialEq>(list: Value<'_>, choices: &[(&str, T)]) -> Result<Vec<T>> {
    let mut words = Vec::new();
    for item in list.items() {
        let word = item.word(choices)?;
        if words.contains(&word) {
            return Err(item.error(format!("{} lists {} twice", list.key, item.string("a word")?)));
        }
        words.push(word);
    }
    Ok(words)
}

type Reader = fn(&str) -> std::result::Result<u64, String>;

/// A rate and its burst, one unit of which is `scale` of the rate's.
fn limit(
    rate: Option<Value<'_>>,
    burst: Option<Value<'_>>,
    scale: u64,
    read_rate: Reader,
    read_burst: Reader,
) -> Result<Option<Rate>> {
    let Some(rate) = rate else {
        return optional(burst, |burst| {
            let rate = burst.key.replace("burst", "rate");
            Err(burst.error(format!("{} means nothing without a {rate}; add one", burst.key)))
        });
    };
    let per_second = rate.quantity(read_rate)?;
    let most = per_second * MAX_BURST_SECONDS / scale;
    let burst = optional(burst, |burst| match burst.quantity(read_burst)? {
        size if size <= most => Ok(size),
        _ => Err(burst.expected(&format!("at most {most}, which is an hour of the rate"))),
    })?;
    let default = per_second.div_ceil(scale * (1_000_000_000 / BURST_NS));
    Ok(Some(Rate { per_second, burst: burst.unwrap_or(default) }))
}
